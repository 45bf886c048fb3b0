// Runs a group's collectives on host memory in order, on a thread of its own. Before each, the ranks compare what they
// have called, here and on the GPU, since Gloo and NCCL would abort, hang or mix up data if that differs.
#pragma once

#include <condition_variable>
#include <deque>
#include <thread>

#include "route.hpp"

namespace drawbar::communication {

// Sums up the collectives that a rank has started on an NCCL communicator. NCCL compares nothing itself.
struct GpuHistory {
  int64_t count = 0;
  uint64_t hash = 0;

  void add(const std::string& group, const Signature& signature) {
    hash = std::hash<std::string>()(std::to_string(hash) + group + signature.describe());
    ++count;
  }
};

class HostQueue {
 public:
  explicit HostQueue(Placement placement);
  HostQueue(HostQueue&&) = delete;
  ~HostQueue();

  // `enqueue` returns the collective's number, from 0. `is_done` and `wait` throw if it or an earlier one has failed.
  int64_t enqueue(Request request, GpuHistory history);
  bool is_done(int64_t number) const;
  void wait(int64_t number) const;

 private:
  // The worker thread shares ownership of this state, since it may outlive the queue.
  struct State {
    Route route;
    std::mutex mutex{};
    std::condition_variable changed{};
    std::deque<std::pair<Request, GpuHistory>> requests{};
    int64_t finished = 0;
    std::exception_ptr failure{};
    bool uses_buffers = false;
    bool is_closed = false;
  };

  static void serve(State& state);
  static void compare_with_peers(Route& route, const Request& request, GpuHistory history);
  static std::exception_ptr run(State& state, const Request& request, GpuHistory history);

  std::shared_ptr<State> state_;
  std::thread thread_;
};

}  // namespace drawbar::communication
