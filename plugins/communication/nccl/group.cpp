#include "group.hpp"

#include <ranges>
#include <utility>

namespace drawbar::communication {
namespace {

// Enqueuing on a full stream blocks, and would do so while holding the watchdog's lock.
constexpr size_t max_in_flight = 128;

}  // namespace

void NcclProcessGroup::begin_initializing() {
  is_initializing_ = true;
  last_progress_ = Clock::now();
}

drawbar_ticket NcclProcessGroup::add(std::unique_ptr<Work> work) {
  if (!is_busy()) last_progress_ = Clock::now();
  works_.push_back(std::move(work));
  return first_ticket_ + std::ssize(works_) - 1;
}

// An idle group is not asked for errors, since a member that has done its part may have left.
void NcclProcessGroup::poll() {
  while (finished_ < works_.size() && works_[finished_]->has_finished()) {
    ++finished_;
    last_progress_ = Clock::now();
  }
  if (is_busy() && context_.communicator.is_ready()) is_initializing_ = false;
}

bool NcclProcessGroup::enqueue_next() {
  while (context_.communicator.is_ready() && enqueued_ - finished_ < max_in_flight) {
    if (enqueued_ == finished_) last_progress_ = Clock::now();
    works_[enqueued_]->enqueue_next_phase();
    if (!works_[enqueued_]->is_enqueued()) continue;
    ++enqueued_;
    return true;
  }
  return false;
}

void NcclProcessGroup::retire_finished() {
  for (; finished_ > 0; --finished_, --enqueued_, ++first_ticket_) {
    works_.front()->copy_result_to_host();
    works_.pop_front();
  }
}

Work* NcclProcessGroup::find(drawbar_ticket ticket) const {
  if (ticket < 0 || ticket >= first_ticket_ + std::ssize(works_))
    throw sdk::Error("this group has no ticket " + std::to_string(ticket));
  return ticket < first_ticket_ ? nullptr : works_[static_cast<size_t>(ticket - first_ticket_)].get();
}

bool NcclProcessGroup::blocks_any_caller_stream() const {
  return std::ranges::any_of(works_ | std::views::drop(finished_), &Work::blocks_caller_stream);
}

}  // namespace drawbar::communication
