#include "group.hpp"

#include <ranges>
#include <utility>

namespace drawbar::communication {
namespace {

// A call on a stream that is full blocks, and would keep the watchdog out.
constexpr size_t most_on_the_stream = 128;

}  // namespace

void StreamGroup::begin_forming() {
  is_forming_ = true;
  last_progress_ = Clock::now();
}

drawbar_ticket StreamGroup::add(std::unique_ptr<Operation> operation) {
  if (!is_busy()) last_progress_ = Clock::now();
  operations_.push_back(std::move(operation));
  return first_ticket_ + std::ssize(operations_) - 1;
}

void StreamGroup::notice_finished() {
  while (finished_ < operations_.size() && operations_[finished_]->has_finished()) {
    ++finished_;
    last_progress_ = Clock::now();
  }
}

// An idle group is not asked for errors, since a member that has done its part may have left.
void StreamGroup::advance() {
  notice_finished();
  while (is_busy() && lane_.communicator.is_ready()) {
    is_forming_ = false;
    if (!has_more_to_enqueue() || enqueued_ - finished_ >= most_on_the_stream) return;
    if (enqueued_ == finished_) last_progress_ = Clock::now();
    operations_[enqueued_]->enqueue_more();
    if (operations_[enqueued_]->is_enqueued()) ++enqueued_;
  }
}

void StreamGroup::collect() {
  for (; finished_ > 0; --finished_, --enqueued_, ++first_ticket_) {
    operations_.front()->deliver();
    operations_.pop_front();
  }
}

Operation* StreamGroup::find(drawbar_ticket ticket) const {
  if (ticket < 0 || ticket >= first_ticket_ + std::ssize(operations_))
    throw sdk::Error("this group has no ticket " + std::to_string(ticket));
  return ticket < first_ticket_ ? nullptr : operations_[static_cast<size_t>(ticket - first_ticket_)].get();
}

bool StreamGroup::is_awaited_by_a_stream() const {
  return std::ranges::any_of(operations_ | std::views::drop(finished_), &Operation::is_handed_over);
}

}  // namespace drawbar::communication
