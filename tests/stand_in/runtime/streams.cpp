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
  std::deque<stand_in::Step> steps;
  size_t finished = 0;
};

// A place in a stream.
struct Mark {
  std::shared_ptr<Queue> queue;
  size_t position = 0;

  // Runs what lies before it, as far as that is possible now.
  bool reach() const {
    while (queue && queue->finished < position) {
      if (!queue->steps.front()()) return false;
      queue->steps.pop_front();
      ++queue->finished;
    }
    return true;
  }
};

std::mutex mutex;

// Never freed, since static objects may use streams at exit.
std::map<cudaStream_t, std::shared_ptr<Queue>>& queues() {
  static auto* const all = new std::map<cudaStream_t, std::shared_ptr<Queue>>{{nullptr, std::make_shared<Queue>()}};
  return *all;
}

Mark end_of(cudaStream_t stream) {
  const std::scoped_lock lock(mutex);
  const std::shared_ptr<Queue>& queue = queues().at(stream == cudaStreamLegacy ? nullptr : stream);
  return {queue, queue->finished + queue->steps.size()};
}

Mark& mark_in(cudaEvent_t event) { return *reinterpret_cast<Mark*>(event); }

Mark recorded_in(cudaEvent_t event) {
  const std::scoped_lock lock(mutex);
  return mark_in(event);
}

cudaError_t poll(const Mark& mark) {
  const std::scoped_lock lock(mutex);
  return mark.reach() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t await(const std::vector<Mark>& marks) {
  for (;; std::this_thread::sleep_for(std::chrono::microseconds(50))) {
    bool are_reached = true;
    for (const Mark& mark : marks) are_reached = poll(mark) == cudaSuccess && are_reached;
    if (are_reached) return cudaSuccess;
  }
}

}  // namespace

void stand_in::enqueue(cudaStream_t stream, Step step) {
  const Mark end = end_of(stream);
  const std::scoped_lock lock(mutex);
  end.queue->steps.push_back(std::move(step));
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): CUDA's names are in another style
cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  const std::scoped_lock lock(mutex);
  const auto queue = std::make_shared<Queue>();
  *stream = reinterpret_cast<cudaStream_t>(queue.get());
  queues()[*stream] = queue;
  return stand_in::start_driver();
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) { return cudaStreamCreate(stream); }

// Work that is left stays for cudaDeviceSynchronize.
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const std::scoped_lock lock(mutex);
  if (stream == nullptr || !queues().contains(stream)) return cudaErrorInvalidResourceHandle;
  if (queues()[stream]->steps.empty()) queues().erase(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return poll(end_of(stream)); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return await({end_of(stream)}); }

cudaError_t cudaDeviceSynchronize() {
  std::vector<Mark> ends;
  {
    const std::scoped_lock lock(mutex);
    for (const auto& queue : std::views::values(queues()))
      ends.push_back({queue, queue->finished + queue->steps.size()});
  }
  return await(ends);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  stand_in::enqueue(stream, [mark = recorded_in(event)] { return mark.reach(); });
  return cudaSuccess;
}

// The function runs on whichever thread waits or polls. As in CUDA, it must make no CUDA call.
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  stand_in::enqueue(stream, [=] {
    function(data);
    return true;
  });
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = reinterpret_cast<cudaEvent_t>(new Mark());
  return stand_in::start_driver();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) { return cudaEventCreate(event); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete &mark_in(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Mark end = end_of(stream);
  const std::scoped_lock lock(mutex);
  mark_in(event) = end;
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return poll(recorded_in(event)); }

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return await({recorded_in(event)}); }
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
