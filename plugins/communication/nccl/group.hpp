// A process group over NCCL. It enqueues its collectives on its stream in order and polls them until they finish,
// without ever blocking.
#pragma once

#include <deque>
#include <memory>

#include "work.hpp"

namespace drawbar::communication {

class NcclProcessGroup {
 public:
  NcclProcessGroup(std::vector<int> members, int rank, ncclComm_t handle)
      : context_{std::move(members), rank, Communicator(handle)} {}

  GroupContext& context() { return context_; }
  const GroupContext& context() const { return context_; }

  // Call it after starting to create or split a communicator. The group is busy until all members have done so.
  void begin_initializing();
  bool is_initializing() const { return is_initializing_; }

  drawbar_ticket add(std::unique_ptr<Work> work);
  int64_t started() const { return first_ticket_ + std::ssize(works_); }

  // `poll` records which collectives have finished. `enqueue_next` continues to enqueue the oldest one that is not yet
  // on the stream, and returns whether it now is. Neither touches the caller's host memory, so the watchdog's thread
  // may call them.
  void poll();
  bool enqueue_next();

  // Copies out the results of finished collectives, and frees their staging buffers.
  void retire_finished();

  // Returns the ticket's work, or null once it has been retired.
  Work* find(drawbar_ticket ticket) const;

  bool is_busy() const { return is_initializing_ || finished_ < works_.size(); }
  bool has_more_to_enqueue() const { return enqueued_ < works_.size(); }
  bool blocks_any_caller_stream() const;

  // Describes the oldest unfinished work. The group must be busy.
  std::string describe_work() const { return is_initializing_ ? "making a group" : works_[finished_]->describe(); }
  Clock::time_point last_progress() const { return last_progress_; }

 private:
  GroupContext context_;
  bool is_initializing_ = false;
  std::deque<std::unique_ptr<Work>> works_;
  drawbar_ticket first_ticket_ = 0;
  size_t finished_ = 0;  // this and `enqueued_` count from the front of `works_`
  size_t enqueued_ = 0;
  Clock::time_point last_progress_;
};

}  // namespace drawbar::communication
