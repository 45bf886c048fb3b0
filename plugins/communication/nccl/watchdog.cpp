#include "watchdog.hpp"

#include <cstdio>

namespace drawbar::communication {
namespace {

constexpr std::chrono::microseconds short_nap{20};
constexpr std::chrono::milliseconds long_nap{10};
constexpr std::chrono::milliseconds spin_time{2};

// How long a rank that leaves waits for what it does not need itself.
constexpr Seconds patience{1};

}  // namespace

Watchdog::Watchdog(int gpu, Seconds timeout, int32_t (*departed_rank)())
    : gpu_(gpu),
      timeout_(timeout),
      patrol_(timeout, departed_rank),
      thread_([this](const std::stop_token& stop) { watch(stop); }) {}

Watchdog::~Watchdog() {
  thread_.request_stop();
  thread_.join();
  const bool was_reported = is_failure_reported_;
  const drawbar_status status = sdk::guarded([&] {
    finish_outstanding_work();
    if (std::ranges::any_of(groups_, &StreamGroup::is_busy)) return Communicator::abort_all(communicators());
    Communicator::close_all(communicators(), gpu_, patience, timeout_);
  });
  // No later call is left to say that a stream went on with wrong data.
  if (status.code != DRAWBAR_SUCCESS && !was_reported) std::fprintf(stderr, "error: nccl: %s\n", status.message);
}

// A collective that a stream waits for counts as done, so only a failure or the timeout may cut it short.
void Watchdog::finish_outstanding_work() {
  const auto began = Clock::now();
  advance_until([&] {
    const bool is_patient = Clock::now() - began < patience;
    return std::ranges::none_of(groups_, is_patient ? &StreamGroup::is_busy : &StreamGroup::is_awaited_by_a_stream);
  });
}

void Watchdog::change(const std::function<void(Groups&)>& work) {
  const std::scoped_lock lock(mutex_);
  attempt([&] {
    work(groups_);
    advance();
  });
  throw_any_failure();
  has_work_.notify_one();
}

bool Watchdog::advance_and_ask(const std::function<bool()>& question) {
  const std::scoped_lock lock(mutex_);
  bool answer = false;
  attempt([&] {
    advance();
    answer = question();
  });
  throw_any_failure();
  return answer;
}

void Watchdog::advance_until(const std::function<bool()>& condition) {
  for (const auto began = Clock::now(); !advance_and_ask(condition);) {
    if (Clock::now() - began < spin_time) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(short_nap);
    }
  }
}

void Watchdog::watch(const std::stop_token& stop) {
  const auto is_urgent = [&] { return std::ranges::any_of(groups_, &StreamGroup::has_more_to_enqueue); };
  std::unique_lock lock(mutex_);
  while (!stop.stop_requested() && !failure_) {
    attempt([&] { advance(); });
    if (is_urgent()) {
      has_work_.wait_for(lock, short_nap);
    } else {
      has_work_.wait_for(lock, stop, long_nap, is_urgent);
    }
  }
}

void Watchdog::attempt(const std::function<void()>& work) {
  if (failure_) return;
  try {
    use_gpu(gpu_);
    work();
  } catch (...) {
    failure_ = std::current_exception();
    Communicator::abort_all(communicators());
  }
}

void Watchdog::advance() {
  const auto checked_at = Clock::now();
  for (StreamGroup& group : groups_) group.advance();
  for (const StreamGroup& group : groups_) patrol_.inspect(group, checked_at);
}

void Watchdog::throw_any_failure() {
  if (!failure_) return;
  is_failure_reported_ = true;
  std::rethrow_exception(failure_);
}

std::vector<Communicator*> Watchdog::communicators() {
  std::vector<Communicator*> all(groups_.size());
  std::ranges::transform(groups_, all.begin(), [](StreamGroup& group) { return &group.lane().communicator; });
  return all;
}

}  // namespace drawbar::communication
