// The simulated NCCL's communicators, which are all non-blocking. As with NCCL on one host, a peer's exit is no error:
// kernels just hang.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "nccl_fabric.hpp"

namespace simulated_gpu {

// What NCCL does in the background. It is called at each poll, until it gives something other than ncclInProgress.
using Job = std::function<ncclResult_t()>;

struct Communicator {
  Fabric* fabric;
  Clique* clique;
  size_t rank;
  size_t size;
  int device;
  std::shared_ptr<std::atomic<bool>> is_aborted = std::make_shared<std::atomic<bool>>(false);
  ncclResult_t state = ncclSuccess;
  Job job{};
  bool was_polled = false;
  bool has_left = false;
  size_t splits = 0;
  std::array<bool, 4> is_connected{};  // by Collective

  // The job is not run before the second poll, so that a caller who polls only once fails.
  ncclResult_t begin(Job next);

  // Refuses a communicator that is busy or has failed.
  ncclResult_t check_ready() const;
};

inline Communicator& from_handle(ncclComm_t handle) { return *reinterpret_cast<Communicator*>(handle); }

// Keeps the message for ncclGetLastError.
ncclResult_t refuse(ncclResult_t result, const std::string& message);

bool are_links_broken();

// Synchronizes the device, as freeing its memory does. Within an NCCL group call, that is put off until the group's
// end.
void free_device_memory();

}  // namespace simulated_gpu
