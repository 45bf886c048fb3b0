#include "communicator.hpp"

#include <future>
#include <thread>

namespace drawbar::communication {
namespace {

ncclResult_t state_of(ncclComm_t handle) {
  ncclResult_t state = ncclSuccess;
  const ncclResult_t result = ncclCommGetAsyncError(handle, &state);
  return result == ncclSuccess ? state : result;
}

void close_in_order(const std::vector<ncclComm_t>& handles, Seconds timeout) {
  const auto began = Clock::now();
  for (ncclComm_t handle : handles) {
    const ncclResult_t result = ncclCommFinalize(handle);
    const bool has_begun = result == ncclSuccess || result == ncclInProgress;
    while (has_begun && state_of(handle) == ncclInProgress && Clock::now() - began < timeout)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    if (has_begun && state_of(handle) == ncclSuccess) {
      ncclCommDestroy(handle);
    } else {
      ncclCommAbort(handle);
    }
  }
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
  config.splitShare = 0;  // groups that shared resources would not move independently
  check_nccl(ncclCommInitRankConfig(&handle_, size, id, rank, &config));
}

void Communicator::begin_split(int color, int key) { check_nccl(ncclCommSplit(handle_, color, key, &child_, nullptr)); }

bool Communicator::is_ready() const {
  const ncclResult_t state = handle_ != nullptr ? state_of(handle_) : ncclSuccess;
  check_nccl(state);
  return state == ncclSuccess;
}

// In one NCCL group, since freeing one communicator waits for the kernels of the others.
void Communicator::abort_all(const std::vector<Communicator*>& all) {
  ncclGroupStart();
  for (Communicator* one : all) {
    if (one->handle_ != nullptr) ncclCommAbort(std::exchange(one->handle_, nullptr));
    if (one->child_ != nullptr) ncclCommAbort(one->take_child());
  }
  ncclGroupEnd();
}

// An abort could free memory that a slower rank still uses. ncclCommDestroy does not, but may block until that rank
// comes.
void Communicator::close_all(const std::vector<Communicator*>& all, int gpu, Seconds grace_period, Seconds timeout) {
  std::vector<ncclComm_t> handles;
  for (Communicator* one : all) {
    if (one->handle_ != nullptr) handles.push_back(std::exchange(one->handle_, nullptr));
  }
  if (handles.empty()) return;
  std::packaged_task<void()> closing([=] {
    cudaSetDevice(gpu);
    close_in_order(handles, timeout);
  });
  const std::future<void> closed = closing.get_future();
  std::thread thread(std::move(closing));
  if (closed.wait_for(grace_period) == std::future_status::ready) {
    thread.join();
  } else {
    thread.detach();
  }
}

}  // namespace drawbar::communication
