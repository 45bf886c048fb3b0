#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

#include "patrol.hpp"

namespace drawbar::communication {

// Owns the groups, and keeps them moving on a thread of its own: the host may be blocked elsewhere, on a stream that
// waits for a collective. The first failure aborts all communicators, which frees such a stream, and every later call
// throws it.
class Watchdog {
 public:
  using Groups = std::deque<StreamGroup>;

  Watchdog(int gpu, Seconds timeout, int32_t (*departed_rank)());
  Watchdog(Watchdog&&) = delete;
  ~Watchdog();

  // The groups may only change within these two. If the function throws, the transport has failed.
  void change(const std::function<void(Groups&)>& work);
  bool advance_and_ask(const std::function<bool()>& question);

  void advance_until(const std::function<bool()>& condition);

 private:
  void watch(const std::stop_token& stop);
  void attempt(const std::function<void()>& work);
  void advance();
  void throw_any_failure();
  void finish_outstanding_work();
  std::vector<Communicator*> communicators();

  int gpu_;
  Seconds timeout_;
  Patrol patrol_;
  std::mutex mutex_;
  std::condition_variable_any has_work_;
  Groups groups_;
  std::exception_ptr failure_;
  bool is_failure_reported_ = false;
  std::jthread thread_;
};

}  // namespace drawbar::communication
