#include "group.hpp"

#include "collectives.hpp"

namespace drawbar::communication {

Group::Group(Segment& segment, std::vector<Member> members) : segment_(&segment), members_(std::move(members)) {
  rank_ = static_cast<int>(std::ranges::find(members_, segment.rank(), &Member::world_rank) - members_.begin());
}

drawbar_ticket Group::enqueue(const drawbar_collective& collective) {
  jobs_.push_back({Request(collective, size())});
  return retired_ + std::ssize(jobs_) - 1;
}

bool Group::is_done(drawbar_ticket ticket) const {
  if (ticket < 0 || ticket >= retired_ + std::ssize(jobs_)) throw sdk::Error("this group gave out no such ticket");
  return ticket < retired_;
}

bool Group::advance() {
  bool moved = false;
  while (run_next_round() || retire_oldest()) moved = true;
  return moved;
}

bool Group::run_next_round() {
  if (task_) {
    if (!has_everyone_reached(&Mailbox::round, round_)) return false;
    check_signatures();
  } else {
    if (finished_ == retired_ + std::ssize(jobs_)) return false;
    task_.emplace(run_collective(*this, running_job().request));
  }
  task_->resume();
  if (task_->done()) {
    task_.reset();
    announce(&Mailbox::finished, ++finished_);
  }
  return true;
}

bool Group::retire_oldest() {
  if (retired_ == finished_) return false;
  if (jobs_.front().lent_buffer && !has_everyone_reached(&Mailbox::finished, retired_ + 1)) return false;
  jobs_.pop_front();
  ++retired_;
  return true;
}

std::suspend_always Group::post(const std::byte* data) {
  Job& job = running_job();
  const bool in_place = data != stage();
  job.lent_buffer = job.lent_buffer || (in_place && data != nullptr);
  ++round_;
  mailbox_of(rank_).posts[static_cast<size_t>(round_) % 2] = {
      .data = data != nullptr ? segment_->offset_of(data) : 0,
      .in_place = in_place,
      .signature = job.request.signature,
  };
  announce(&Mailbox::round, round_);
  return {};
}

bool Group::is_all_in_place() const {
  for (int member = 0; member < size(); ++member) {
    if (!is_in_place(member)) return false;
  }
  return true;
}

std::vector<int> Group::awaited_ranks() const {
  std::vector<int> ranks;
  for (int member = 0; member < size() && !jobs_.empty(); ++member) {
    const Mailbox& mailbox = mailbox_of(member);
    const bool is_late = retired_ < finished_ ? mailbox.finished <= retired_ : mailbox.round < round_;
    if (is_late) ranks.push_back(world_rank(member));
  }
  return ranks;
}

std::string Group::oldest_collective() const { return jobs_.front().request.signature.describe(); }

Mailbox& Group::mailbox_of(int member) const {
  return *reinterpret_cast<Mailbox*>(segment_->at(members_[static_cast<size_t>(member)].mailbox));
}

const Mailbox::Post& Group::post_of(int member) const {
  return mailbox_of(member).posts[static_cast<size_t>(round_) % 2];
}

bool Group::has_everyone_reached(std::atomic<int64_t> Mailbox::* counter, int64_t value) const {
  for (int member = 0; member < size(); ++member) {
    if ((mailbox_of(member).*counter).load() < value) return false;
  }
  return true;
}

void Group::check_signatures() const {
  for (int member = 1; member < size(); ++member)
    post_of(0).signature.expect_same(world_rank(0), post_of(member).signature, world_rank(member));
}

void Group::announce(std::atomic<int64_t> Mailbox::* counter, int64_t value) const {
  (mailbox_of(rank_).*counter).store(value);
  for (const Member& member : members_) segment_->wake(member.world_rank);
}

}  // namespace drawbar::communication
