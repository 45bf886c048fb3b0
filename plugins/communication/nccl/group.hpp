#pragma once

#include <deque>
#include <memory>

#include "operation.hpp"

namespace drawbar::communication {

// Takes a group's collectives to its stream in order, and follows them to their end, without ever blocking.
class StreamGroup {
 public:
  StreamGroup(std::vector<int> members, int rank, ncclComm_t handle)
      : lane_{std::move(members), rank, Communicator(handle)} {}

  Lane& lane() { return lane_; }
  const Lane& lane() const { return lane_; }

  // After a call that makes a communicator, which needs all members.
  void begin_forming();
  bool is_forming() const { return is_forming_; }

  drawbar_ticket add(std::unique_ptr<Operation> operation);

  // Does all that can be done now, but touches none of the caller's host memory.
  void advance();

  // Delivers the finished collectives' results, and frees their staging.
  void collect();

  // Null once it has been collected.
  Operation* find(drawbar_ticket ticket) const;

  bool is_busy() const { return is_forming_ || finished_ < operations_.size(); }
  bool has_more_to_enqueue() const { return enqueued_ < operations_.size(); }
  bool is_awaited_by_a_stream() const;

  // Of a busy group.
  std::string describe_work() const { return is_forming_ ? "making a group" : operations_[finished_]->describe(); }
  Clock::time_point last_progress() const { return last_progress_; }

 private:
  void notice_finished();

  Lane lane_;
  bool is_forming_ = false;
  std::deque<std::unique_ptr<Operation>> operations_;
  drawbar_ticket first_ticket_ = 0;
  size_t finished_ = 0;  // both count from the front of `operations_`
  size_t enqueued_ = 0;
  Clock::time_point last_progress_;
};

}  // namespace drawbar::communication
