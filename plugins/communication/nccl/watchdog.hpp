// Owns the process groups and advances them on its own thread, since the host may be blocked on a stream that waits for
// a collective. The first failure aborts all communicators, which unblocks such a stream, and every later call throws
// it.
#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

#include "hang_detector.hpp"
#include "launch_order.hpp"

namespace drawbar::communication {

class Watchdog {
 public:
  using Groups = std::deque<NcclProcessGroup>;

  Watchdog(int gpu, Seconds timeout, int32_t (*departed_rank)());
  Watchdog(Watchdog&&) = delete;
  ~Watchdog();

  // Both run the function under the lock, and groups may change only there. If it throws, the transport has failed.
  void change(const std::function<void(Groups&)>& action);
  bool advance_and_test(const std::function<bool()>& condition);

  drawbar_ticket start(NcclProcessGroup& group, std::unique_ptr<Work> work);
  void advance_until(const std::function<bool()>& condition);

 private:
  void watch(const std::stop_token& stop);
  void run_or_abort(const std::function<void()>& action);
  void advance();
  void throw_any_failure();
  void finish_outstanding_work();
  std::vector<Communicator*> communicators();

  int gpu_;
  HangDetector hang_detector_;
  std::mutex mutex_;
  std::condition_variable_any has_work_;
  Groups groups_;
  LaunchOrder launch_order_;
  std::exception_ptr failure_;
  bool is_failure_reported_ = false;
  std::jthread thread_;
};

}  // namespace drawbar::communication
