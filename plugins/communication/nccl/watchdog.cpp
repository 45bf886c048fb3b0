#include "watchdog.hpp"

#include <cstdio>

namespace drawbar::communication {
namespace {

constexpr std::chrono::microseconds short_sleep{20};
constexpr std::chrono::milliseconds long_sleep{10};
constexpr std::chrono::milliseconds spin_time{2};

// How long a rank that shuts down waits for work that only its peers need.
constexpr Seconds shutdown_grace_period{1};

}  // namespace

Watchdog::Watchdog(int gpu, Seconds timeout, int32_t (*departed_rank)())
    : gpu_(gpu),
      hang_detector_(timeout, departed_rank),
      thread_([this](const std::stop_token& stop) { watch(stop); }) {}

Watchdog::~Watchdog() {
  thread_.request_stop();
  thread_.join();
  const bool was_reported = is_failure_reported_;
  const drawbar_status status = sdk::guarded([&] {
    finish_outstanding_work();
    if (std::ranges::any_of(groups_, &NcclProcessGroup::is_busy)) return Communicator::abort_all(communicators());
    Communicator::close_all(communicators(), shutdown_grace_period);
  });
  // The error is printed, since no later call can report that a stream continued with wrong data.
  if (status.code != DRAWBAR_SUCCESS && !was_reported) std::fprintf(stderr, "error: nccl: %s\n", status.message);
}

// Once the caller's stream waits for a collective, the caller treats it as done. So only a failure or the timeout may
// abort such a collective.
void Watchdog::finish_outstanding_work() {
  const auto began = Clock::now();
  advance_until([&] {
    const bool is_in_grace_period = Clock::now() - began < shutdown_grace_period;
    return std::ranges::none_of(
        groups_, is_in_grace_period ? &NcclProcessGroup::is_busy : &NcclProcessGroup::blocks_any_caller_stream);
  });
}

void Watchdog::change(const std::function<void(Groups&)>& action) {
  const std::scoped_lock lock(mutex_);
  run_or_abort([&] {
    action(groups_);
    advance();
  });
  throw_any_failure();
  has_work_.notify_one();
}

drawbar_ticket Watchdog::start(NcclProcessGroup& group, std::unique_ptr<Work> work) {
  drawbar_ticket ticket = 0;
  change([&](Groups& /*groups*/) {
    ticket = group.add(std::move(work));
    launch_order_.add(group);
  });
  return ticket;
}

bool Watchdog::advance_and_test(const std::function<bool()>& condition) {
  const std::scoped_lock lock(mutex_);
  bool result = false;
  run_or_abort([&] {
    advance();
    result = condition();
  });
  throw_any_failure();
  return result;
}

void Watchdog::advance_until(const std::function<bool()>& condition) {
  for (const auto began = Clock::now(); !advance_and_test(condition);) {
    if (Clock::now() - began < spin_time) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(short_sleep);
    }
  }
}

void Watchdog::watch(const std::stop_token& stop) {
  const auto needs_enqueuing = [&] { return std::ranges::any_of(groups_, &NcclProcessGroup::has_more_to_enqueue); };
  std::unique_lock lock(mutex_);
  while (!stop.stop_requested() && !failure_) {
    run_or_abort([&] { advance(); });
    if (needs_enqueuing()) {
      has_work_.wait_for(lock, short_sleep);
    } else {
      has_work_.wait_for(lock, stop, long_sleep, needs_enqueuing);
    }
  }
}

void Watchdog::run_or_abort(const std::function<void()>& action) {
  if (failure_) return;
  try {
    use_gpu(gpu_);
    action();
  } catch (...) {
    failure_ = std::current_exception();
    Communicator::abort_all(communicators());
  }
}

void Watchdog::advance() {
  const auto checked_at = Clock::now();
  for (NcclProcessGroup& group : groups_) group.poll();
  launch_order_.advance();
  for (const NcclProcessGroup& group : groups_) hang_detector_.check(group, checked_at);
}

void Watchdog::throw_any_failure() {
  if (!failure_) return;
  is_failure_reported_ = true;
  std::rethrow_exception(failure_);
}

std::vector<Communicator*> Watchdog::communicators() {
  std::vector<Communicator*> all(groups_.size());
  std::ranges::transform(groups_, all.begin(), [](NcclProcessGroup& group) { return &group.context().communicator; });
  return all;
}

}  // namespace drawbar::communication
