#include "nccl_communicator.hpp"

#include <algorithm>
#include <mutex>
#include <utility>
#include <vector>

#include "runtime.hpp"

namespace simulated_gpu {
namespace {

std::atomic<bool> links_are_broken = false;
std::mutex last_error_mutex;
std::array<char, 256> last_error;

ncclComm_t handle_of(Communicator* communicator) { return reinterpret_cast<ncclComm_t>(communicator); }

ncclResult_t poll_join(const Communicator& self) {
  if (self.clique->arrived < self.size) return ncclInProgress;
  for (size_t rank = 0; rank < self.size; ++rank) {
    if (rank != self.rank && self.clique->devices[rank] == self.device)
      return refuse(ncclInvalidUsage, "Duplicate GPU detected : rank " + std::to_string(self.rank) + " and rank " +
                                          std::to_string(rank) + " both on CUDA device " + std::to_string(self.device));
  }
  return ncclSuccess;
}

ncclComm_t child_of(const Communicator& parent, const Split& split) {
  const int color = split.requests[parent.rank].color;
  if (color == NCCL_SPLIT_NOCOLOR) return nullptr;
  std::vector<size_t> members;
  for (size_t rank = 0; rank < parent.size; ++rank) {
    if (split.requests[rank].color == color) members.push_back(rank);
  }
  std::ranges::sort(members, {}, [&](size_t rank) { return std::pair(split.requests[rank].key, rank); });
  Clique* clique = &parent.fabric->cliques.at(split.requests[members.front()].spare_clique);
  const auto rank = static_cast<size_t>(std::ranges::find(members, parent.rank) - members.begin());
  return handle_of(new Communicator{parent.fabric, clique, rank, members.size(), parent.device});
}

void leave(Communicator& self) {
  if (!std::exchange(self.has_left, true)) ++self.clique->left;
}

}  // namespace

ncclResult_t Communicator::begin(Job next) {
  job = std::move(next);
  was_polled = false;
  return state = ncclInProgress;
}

ncclResult_t Communicator::check_ready() const {
  if (state == ncclInProgress) return refuse(ncclInvalidArgument, "the communicator's last call is still in progress");
  return has_left ? refuse(ncclInvalidArgument, "the communicator is finalized") : state;
}

ncclResult_t refuse(ncclResult_t result, const std::string& message) {
  const std::scoped_lock lock(last_error_mutex);
  last_error.at(message.copy(last_error.data(), last_error.size() - 1)) = '\0';
  return result;
}

bool are_links_broken() { return links_are_broken; }

}  // namespace simulated_gpu

using simulated_gpu::Communicator;
using simulated_gpu::from_handle;
using simulated_gpu::refuse;

void simulated_gpu_break_links() { simulated_gpu::links_are_broken = true; }

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): NCCL's names are in another style
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return simulated_gpu::Fabric::make(*id) ? ncclSuccess : refuse(ncclSystemError, "cannot make shared memory");
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
  if (rank < 0 || rank >= size) return refuse(ncclInvalidArgument, "the rank is out of range");
  if (config == nullptr || config->blocking != 0 || std::cmp_greater(size, simulated_gpu::max_ranks))
    return refuse(ncclInternalError, "the simulated NCCL has only non-blocking communicators of up to 8 ranks");
  simulated_gpu::Fabric* fabric = simulated_gpu::Fabric::open(id);
  if (fabric == nullptr) return refuse(ncclSystemError, "the id's maker cannot be reached");
  auto* self = new Communicator{fabric, fabric->cliques.data(), static_cast<size_t>(rank), static_cast<size_t>(size),
                                simulated_gpu::current_device()};
  *handle = simulated_gpu::handle_of(self);
  self->clique->devices[self->rank] = self->device;
  ++self->clique->arrived;
  return self->begin([self] { return simulated_gpu::poll_join(*self); });
}

// Like the real one, it reports success while the parent is still in progress, and sets `child` only at the end.
ncclResult_t ncclCommSplit(ncclComm_t handle, int color, int key, ncclComm_t* child, ncclConfig_t* /*config*/) {
  Communicator& self = from_handle(handle);
  if (const ncclResult_t result = self.check_ready(); result != ncclSuccess) return result;
  *child = nullptr;
  simulated_gpu::Split& split = self.clique->splits.at(self.splits++);
  split.requests[self.rank] = {color, key, ++self.fabric->latest_clique};
  ++split.arrived;
  self.begin([&self, &split, child] {
    if (split.arrived < self.size) return ncclInProgress;
    *child = simulated_gpu::child_of(self, split);
    return ncclSuccess;
  });
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
  Communicator& self = from_handle(handle);
  if (simulated_gpu::are_links_broken()) self.state = refuse(ncclSystemError, "a link is broken");
  if (self.state == ncclInProgress && std::exchange(self.was_polled, true)) self.state = self.job();
  *state = self.state;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
  Communicator& self = from_handle(handle);
  if (const ncclResult_t result = self.check_ready(); result != ncclSuccess) return result;
  simulated_gpu::leave(self);
  return self.begin([&self] { return self.clique->left < self.size ? ncclInProgress : ncclSuccess; });
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  if (from_handle(handle).state == ncclInProgress) return from_handle(handle).check_ready();
  simulated_gpu::leave(from_handle(handle));
  simulated_gpu::free_device_memory();
  delete &from_handle(handle);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  *from_handle(handle).is_aborted = true;
  from_handle(handle).state = ncclSuccess;
  return ncclCommDestroy(handle);
}

const char* ncclGetLastError(ncclComm_t /*unused*/) { return simulated_gpu::last_error.data(); }

const char* ncclGetErrorString(ncclResult_t result) {
  switch (result) {
    case ncclSystemError: return "unhandled system error";
    case ncclInternalError: return "internal error";
    case ncclInvalidArgument: return "invalid argument";
    case ncclInvalidUsage: return "invalid usage";
    default: return "unknown result code";
  }
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
