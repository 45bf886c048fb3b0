// The base class of transports that have no progress thread (shm, mpi): every call advances all process groups.
#pragma once

#include <deque>
#include <drawbar/sdk/communication.hpp>
#include <exception>

namespace drawbar::communication {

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

  // Returns whether any group made progress.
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
  std::exception_ptr failure_;  // kept, since the ranks stay out of sync after a failed collective
};

}  // namespace drawbar::communication
