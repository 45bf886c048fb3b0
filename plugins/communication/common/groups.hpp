#pragma once

#include <deque>
#include <drawbar/sdk/communication.hpp>
#include <exception>

namespace drawbar::communication {

// The base of a transport without a helper thread, where every call moves all groups on.
template <class OwnGroup>
class PolledGroups {
 public:
  using Group = OwnGroup;

  drawbar_ticket start(Group& group, const drawbar_collective& collective) {
    const drawbar_ticket ticket = group.enqueue(collective);
    advance();
    return ticket;
  }

  bool test(Group& group, drawbar_ticket ticket) {
    advance();
    return group.is_done(ticket);
  }

 protected:
  std::deque<Group>& groups() { return groups_; }

  // Says whether anything has moved.
  bool advance() {
    if (failure_) std::rethrow_exception(failure_);
    try {
      bool moved = false;
      for (Group& group : groups_) moved = group.advance() || moved;
      return moved;
    } catch (...) {
      failure_ = std::current_exception();
      throw;
    }
  }

  [[noreturn]] void fail(const sdk::Error& error) { std::rethrow_exception(failure_ = std::make_exception_ptr(error)); }

 private:
  std::deque<Group> groups_;
  std::exception_ptr failure_;  // a failed collective leaves the ranks out of step for good
};

}  // namespace drawbar::communication
