#pragma once

#include <optional>

#include "announcement.hpp"
#include "communication/common/request.hpp"
#include "communication/common/task.hpp"

namespace drawbar::communication {

// One collective. NCCL does not notice ranks that disagree, so their signatures travel ahead of the data, and the host
// compares them while the stream goes on.
class Operation {
 public:
  Operation(const Lane& lane, Staging::Pool& pool, const drawbar_collective& collective, int gpu);
  Operation(Operation&&) = delete;

  std::string describe() const { return request_.signature.describe(); }

  // Gives the lane's stream the next piece. The communicator must be ready.
  void enqueue_more() const { enqueuing_.resume(); }
  bool is_enqueued() const { return end_.is_recorded(); }

  // Throws if the ranks turn out to disagree.
  bool has_finished();

  // Handing over leaves the waiting to the caller's stream.
  bool can_hand_over() const { return is_on_device_ && is_enqueued(); }
  void hand_over();
  bool is_handed_over() const { return is_handed_over_; }

  // Writes a finished result to a buffer in host memory.
  void deliver() const;

 private:
  Task enqueue();
  void compare_announcements();

  const Lane* lane_;
  bool is_on_device_;
  Request request_;
  const std::byte* source_;
  size_t receive_bytes_ = 0;
  cudaStream_t callers_stream_;
  std::optional<Announcement<Signature>> signatures_;
  std::optional<Announcement<int64_t>> counts_;  // of an all-to-all: what a member sends, then what it receives
  std::optional<Staging> staged_source_;
  std::optional<Staging> staged_result_;
  Event start_;
  Event end_;
  bool signatures_agree_ = false;
  bool counts_agree_ = false;
  bool is_handed_over_ = false;
  Task enqueuing_ = enqueue();
};

}  // namespace drawbar::communication
