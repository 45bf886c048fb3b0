// Streams and events. No stream is ordered with the null stream unless an event says so.
#include <chrono>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <ranges>
#include <thread>
#include <vector>

#include "runtime.hpp"

namespace {

struct Queue {
  std::deque<simulated_gpu::StreamTask> tasks;
  size_t finished = 0;
};

struct StreamPosition {
  std::shared_ptr<Queue> queue;
  size_t position = 0;

  // Runs the stream's tasks up to this position, as far as they can go now. Returns whether it got there.
  bool reach() const {
    while (queue && queue->finished < position) {
      if (!queue->tasks.front()()) return false;
      queue->tasks.pop_front();
      ++queue->finished;
    }
    return true;
  }
};

std::mutex streams_mutex;

// Never freed, since static objects may use streams at exit.
std::map<cudaStream_t, std::shared_ptr<Queue>>& queues() {
  static auto* const all = new std::map<cudaStream_t, std::shared_ptr<Queue>>{{nullptr, std::make_shared<Queue>()}};
  return *all;
}

StreamPosition end_of(cudaStream_t stream) {
  const std::scoped_lock lock(streams_mutex);
  const std::shared_ptr<Queue>& queue = queues().at(stream == cudaStreamLegacy ? nullptr : stream);
  return {queue, queue->finished + queue->tasks.size()};
}

StreamPosition& position_in(cudaEvent_t event) { return *reinterpret_cast<StreamPosition*>(event); }

StreamPosition recorded_in(cudaEvent_t event) {
  const std::scoped_lock lock(streams_mutex);
  return position_in(event);
}

cudaError_t poll(const StreamPosition& target) {
  const std::scoped_lock lock(streams_mutex);
  return target.reach() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t await(const std::vector<StreamPosition>& targets) {
  for (;; std::this_thread::sleep_for(std::chrono::microseconds(50))) {
    bool are_reached = true;
    for (const StreamPosition& target : targets) are_reached = poll(target) == cudaSuccess && are_reached;
    if (are_reached) return cudaSuccess;
  }
}

}  // namespace

void simulated_gpu::enqueue(cudaStream_t stream, StreamTask task) {
  const StreamPosition end = end_of(stream);
  const std::scoped_lock lock(streams_mutex);
  end.queue->tasks.push_back(std::move(task));
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): CUDA's names are in another style
cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  const std::scoped_lock lock(streams_mutex);
  const auto queue = std::make_shared<Queue>();
  *stream = reinterpret_cast<cudaStream_t>(queue.get());
  queues()[*stream] = queue;
  return simulated_gpu::start_driver();
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) { return cudaStreamCreate(stream); }

// Work that is left stays for cudaDeviceSynchronize.
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const std::scoped_lock lock(streams_mutex);
  if (stream == nullptr || !queues().contains(stream)) return cudaErrorInvalidResourceHandle;
  if (queues()[stream]->tasks.empty()) queues().erase(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return poll(end_of(stream)); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return await({end_of(stream)}); }

cudaError_t cudaDeviceSynchronize() {
  std::vector<StreamPosition> ends;
  {
    const std::scoped_lock lock(streams_mutex);
    for (const auto& queue : std::views::values(queues()))
      ends.push_back({queue, queue->finished + queue->tasks.size()});
  }
  return await(ends);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  simulated_gpu::enqueue(stream, [target = recorded_in(event)] { return target.reach(); });
  return cudaSuccess;
}

// The function runs on whichever thread waits or polls. As in CUDA, it must make no CUDA call.
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  simulated_gpu::enqueue(stream, [=] {
    function(data);
    return true;
  });
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = reinterpret_cast<cudaEvent_t>(new StreamPosition());
  return simulated_gpu::start_driver();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) { return cudaEventCreate(event); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete &position_in(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const StreamPosition end = end_of(stream);
  const std::scoped_lock lock(streams_mutex);
  position_in(event) = end;
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return poll(recorded_in(event)); }

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return await({recorded_in(event)}); }
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
