#include "group.hpp"

#include "collectives.hpp"

namespace drawbar::communication {

Group::Group(Segment& segment, std::vector<Member> members) : segment_(&segment), members_(std::move(members)) {
  rank_ = static_cast<int>(std::ranges::find(members_, segment.rank(), &Member::world_rank) - members_.begin());
}

drawbar_ticket Group::enqueue(const drawbar_collective& collective) {
  works_.push_back({Request(collective, size())});
  return retired_ + std::ssize(works_) - 1;
}

bool Group::is_done(drawbar_ticket ticket) const {
  if (ticket < 0 || ticket >= retired_ + std::ssize(works_)) throw sdk::Error("this group gave out no such ticket");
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
    if (finished_ == retired_ + std::ssize(works_)) return false;
    task_.emplace(run_collective(*this, running_work().request));
  }
  task_->resume();
  if (task_->done()) {
    task_.reset();
    store_and_wake(&Mailbox::finished, ++finished_);
  }
  return true;
}

bool Group::retire_oldest() {
  if (retired_ == finished_) return false;
  if (works_.front().is_read_in_place && !has_everyone_reached(&Mailbox::finished, retired_ + 1)) return false;
  works_.pop_front();
  ++retired_;
  return true;
}

std::suspend_always Group::post(const std::byte* data) {
  Work& work = running_work();
  const bool in_place = data != staging();
  work.is_read_in_place = work.is_read_in_place || (in_place && data != nullptr);
  ++round_;
  mailbox_of(rank_).posts[static_cast<size_t>(round_) % 2] = {
      .data = data != nullptr ? segment_->offset_of(data) : 0,
      .in_place = in_place,
      .signature = work.request.signature,
  };
  store_and_wake(&Mailbox::round, round_);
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
  for (int member = 0; member < size() && !works_.empty(); ++member) {
    const Mailbox& mailbox = mailbox_of(member);
    const bool is_late = retired_ < finished_ ? mailbox.finished <= retired_ : mailbox.round < round_;
    if (is_late) ranks.push_back(world_rank(member));
  }
  return ranks;
}

std::string Group::oldest_collective() const { return works_.front().request.signature.describe(); }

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

void Group::store_and_wake(std::atomic<int64_t> Mailbox::* counter, int64_t value) const {
  (mailbox_of(rank_).*counter).store(value);
  for (const Member& member : members_) segment_->wake(member.world_rank);
}

}  // namespace drawbar::communication
