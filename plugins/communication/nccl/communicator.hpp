// Creates, splits, aborts and destroys NCCL communicators. They are non-blocking: after each call, whatever it returns,
// nothing more may be issued to the communicator or its stream until `is_ready`.
#pragma once

#include <drawbar/abi/communication.h>
#include <nccl.h>

#include <utility>
#include <vector>

#include "communication/common/waiting.hpp"

namespace drawbar::communication {

// Throws on an error. ncclInProgress is not one.
void check_nccl(ncclResult_t result);

// Rank 0 creates NCCL's unique id and broadcasts it. All ranks must call this.
ncclUniqueId broadcast_unique_id(const drawbar_world& world);

// Wraps an ncclComm_t. The handle is null in a group of one rank.
class Communicator {
 public:
  explicit Communicator(ncclComm_t handle) : handle_(handle) {}
  Communicator(Communicator&&) = delete;

  ncclComm_t get() const { return handle_; }

  void begin_join(const ncclUniqueId& id, int rank, int size);
  void begin_split(int color, int key);
  ncclComm_t take_child() { return std::exchange(child_, nullptr); }

  // True once the last call has completed. Throws if NCCL has reported an asynchronous error.
  bool is_ready() const;

  // Aborts the communicators' kernels and frees them. Parents must come before their children.
  static void abort_all(const std::vector<Communicator*>& all);

  // Destroys idle communicators together with the other ranks. What is left after `grace_period` waits for the next
  // call, or the end of the process.
  static void close_all(const std::vector<Communicator*>& all, Seconds grace_period);

 private:
  ncclComm_t handle_;
  ncclComm_t child_ = nullptr;  // NCCL's own thread writes it, until the split is ready
};

}  // namespace drawbar::communication
