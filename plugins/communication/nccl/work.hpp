// One collective in flight, like c10d's Work. NCCL does not detect ranks that call different collectives, so for a
// checked one their signatures are all-gathered ahead of the data, and the host compares them while the stream runs on.
#pragma once

#include <optional>

#include "communication/common/request.hpp"
#include "communication/common/task.hpp"
#include "metadata_gather.hpp"

namespace drawbar::communication {

class Work {
 public:
  Work(const GroupContext& context, StagingBuffer::Pool& pool, const drawbar_collective& collective, int gpu,
       bool is_checked);
  Work(Work&&) = delete;

  std::string describe() const { return request_.signature.describe(); }

  // Enqueues up to the next NCCL call on the group's stream. The communicator must be ready.
  void enqueue_next_phase() const { enqueuing_.resume(); }
  bool is_enqueued() const { return end_.is_recorded(); }

  // True once the collective has finished on the device. Throws if the ranks called different collectives.
  bool has_finished();

  // For device buffers: makes the caller's stream wait for the collective, so that the host need not.
  bool can_block_caller_stream() const { return is_on_device_ && is_enqueued(); }
  void block_caller_stream();
  bool blocks_caller_stream() const { return blocks_caller_stream_; }

  // Copies a finished result to the caller's buffer, if that is in host memory.
  void copy_result_to_host() const;

 private:
  Task enqueue();
  void compare_metadata();

  const GroupContext* context_;
  bool is_on_device_;
  Request request_;
  const std::byte* source_;
  size_t receive_bytes_ = 0;
  cudaStream_t caller_stream_;
  std::optional<MetadataGather<Signature>> signatures_;
  std::optional<MetadataGather<int64_t>> counts_;  // for an all-to-all: each member's send, then receive counts
  std::optional<StagingBuffer> staged_source_;
  std::optional<StagingBuffer> staged_result_;
  Event start_;
  Event end_;
  bool signatures_agree_ = false;
  bool counts_agree_ = false;
  bool blocks_caller_stream_ = false;
  Task enqueuing_ = enqueue();
};

}  // namespace drawbar::communication
