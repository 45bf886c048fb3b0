#include "nccl_kernel.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "runtime.hpp"

namespace simulated_gpu {
namespace {

std::mutex launches_mutex;
std::vector<long> launches;

void note_launch(const void* communicator) {
  static std::map<const void*, long> numbers;
  const std::scoped_lock lock(launches_mutex);
  launches.push_back(numbers.try_emplace(communicator, numbers.size()).first->second);
}

}  // namespace

void Kernel::send(size_t peer, std::byte* data, size_t bytes) {
  transfers_.push_back({&communicator_->clique->pipes[communicator_->rank][peer], true, data, bytes});
}

void Kernel::receive(size_t peer, std::byte* data, size_t bytes) {
  transfers_.push_back({&communicator_->clique->pipes[peer][communicator_->rank], false, data, bytes});
}

void Kernel::connect(Collective collective) {
  const auto index = static_cast<size_t>(collective);
  std::atomic<size_t>& connected = communicator_->clique->connected.at(index);
  if (!std::exchange(communicator_->is_connected.at(index), true)) ++connected;
  is_connected_ = [&connected, size = communicator_->size] { return connected == size; };
}

void Kernel::connect_transfers() {
  for (const Transfer& transfer : transfers_)
    (transfer.is_outgoing ? transfer.pipe->has_writer : transfer.pipe->has_reader) = true;
  is_connected_ = [transfers = transfers_] {
    return std::ranges::all_of(transfers,
                               [](const Transfer& one) { return one.pipe->has_writer && one.pipe->has_reader; });
  };
}

ncclResult_t Kernel::launch() const {
  return communicator_->begin([kernel = *this] {
    if (!kernel.is_connected_()) return ncclInProgress;
    note_launch(kernel.communicator_);
    enqueue(kernel.stream_, [running = kernel, is_aborted = kernel.communicator_->is_aborted]() mutable {
      return *is_aborted || (!are_links_broken() && running.run());
    });
    return ncclSuccess;
  });
}

bool Kernel::run() {
  std::set<std::pair<Pipe*, bool>> unfinished;  // a later transfer through the same end of a pipe must wait
  for (Transfer& transfer : transfers_) {
    const std::pair end(transfer.pipe, transfer.is_outgoing);
    if (unfinished.contains(end)) continue;
    const size_t moved = transfer.is_outgoing ? transfer.pipe->write(transfer.data, transfer.bytes_left)
                                              : transfer.pipe->read(transfer.data, transfer.bytes_left);
    transfer.data += moved;
    transfer.bytes_left -= moved;
    if (transfer.bytes_left > 0) unfinished.insert(end);
  }
  if (unfinished.empty()) last_work_();
  return unfinished.empty();
}

}  // namespace simulated_gpu

std::vector<long> simulated_gpu_launches() {
  const std::scoped_lock lock(simulated_gpu::launches_mutex);
  return simulated_gpu::launches;
}
