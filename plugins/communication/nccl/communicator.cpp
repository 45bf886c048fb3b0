#include "communicator.hpp"

#include <mutex>
#include <thread>

namespace drawbar::communication {
namespace {

ncclResult_t state_of(ncclComm_t handle) {
  ncclResult_t state = ncclSuccess;
  const ncclResult_t result = ncclCommGetAsyncError(handle, &state);
  return result == ncclSuccess ? state : result;
}

// Frees the communicator if NCCL has finished finalizing it, and returns whether it did.
bool free_if_finalized(ncclComm_t handle) {
  const ncclResult_t state = state_of(handle);
  if (state != ncclInProgress) state == ncclSuccess ? ncclCommDestroy(handle) : ncclCommAbort(handle);
  return state != ncclInProgress;
}

}  // namespace

void check_nccl(ncclResult_t result) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  const std::string detail = ncclGetLastError(nullptr);
  sdk::require(
      result != ncclInvalidUsage || detail.find("Duplicate GPU") == std::string::npos,
      R"(two ranks are on one GPU, which NCCL refuses; give each its own, or set "communication.type" to "shm" ()" +
          detail + ")");
  throw sdk::Error(std::string("NCCL failed: ") + ncclGetErrorString(result) + (detail.empty() ? "" : ": " + detail),
                   result == ncclRemoteError ? DRAWBAR_PEER_FAILURE : DRAWBAR_FAILURE);
}

ncclUniqueId broadcast_unique_id(const drawbar_world& world) {
  if (world.share == nullptr) throw sdk::Error("the host has no way to send NCCL's id to the other ranks");
  ncclUniqueId id{};
  if (world.rank == 0) check_nccl(ncclGetUniqueId(&id));
  sdk::check(world.share(&world, &id, sizeof(id)));
  return id;
}

void Communicator::begin_join(const ncclUniqueId& id, int rank, int size) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  config.splitShare = 0;  // communicators that share resources cannot progress independently
  check_nccl(ncclCommInitRankConfig(&handle_, size, id, rank, &config));
}

void Communicator::begin_split(int color, int key) { check_nccl(ncclCommSplit(handle_, color, key, &child_, nullptr)); }

bool Communicator::is_ready() const {
  const ncclResult_t state = handle_ != nullptr ? state_of(handle_) : ncclSuccess;
  check_nccl(state);
  return state == ncclSuccess;
}

// The aborts form one NCCL group call, since freeing one communicator waits for the kernels of the others.
void Communicator::abort_all(const std::vector<Communicator*>& all) {
  ncclGroupStart();
  for (Communicator* one : all) {
    if (one->handle_ != nullptr) ncclCommAbort(std::exchange(one->handle_, nullptr));
    if (one->child_ != nullptr) ncclCommAbort(one->take_child());
  }
  ncclGroupEnd();
}

// An abort could free memory that a slower rank still uses, and ncclCommDestroy would block until that rank comes.
void Communicator::close_all(const std::vector<Communicator*>& all, Seconds grace_period) {
  static std::mutex mutex;
  static std::vector<ncclComm_t> closing;
  const std::scoped_lock lock(mutex);
  for (Communicator* one : all) {
    if (one->handle_ == nullptr) continue;
    ncclCommFinalize(closing.emplace_back(std::exchange(one->handle_, nullptr)));
  }
  for (const auto began = Clock::now(); !closing.empty() && Clock::now() - began < grace_period;) {
    if (std::erase_if(closing, free_if_finalized) == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace drawbar::communication
