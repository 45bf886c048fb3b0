#include "distributed/stop_signals.hpp"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>

#include "distributed/launcher_link.hpp"
#include "drawbar/checkpoint.hpp"

namespace drawbar {
namespace {

std::atomic<int> caught = 0;
std::atomic<std::chrono::steady_clock::rep> caught_at = 0;
std::atomic<int> owner = 0;

void end_if_from_owner(int /*signal*/, siginfo_t* info, void* /*context*/) {
  if (info->si_pid == owner) _exit(0);
}

void note_signal(int signal, siginfo_t* info, void* /*context*/) {
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  if (caught == 0) {
    caught_at = now.count();
    caught = signal;
  } else if (distributed::is_second_request(signal, info->si_code,
                                            now - std::chrono::steady_clock::duration(caught_at))) {
    _exit(util::exit_by_signal + signal);
  }
}

sighandler_t handler_of(int signal) {
  struct sigaction present{};
  sigaction(signal, nullptr, &present);
  return present.sa_handler;
}

}  // namespace

bool distributed::is_second_request(int signal, int code, std::chrono::steady_clock::duration since_first) {
  return signal != SIGHUP && (code == SI_KERNEL || since_first >= repeat_window);
}

void catch_stop_signals() {
  struct sigaction action{};
  action.sa_sigaction = note_signal;
  action.sa_flags = SA_RESTART | SA_SIGINFO;
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);
  // SIGHUP is left alone if nohup ignores it or the program has its own handler.
  if (handler_of(SIGHUP) == SIG_DFL) sigaction(SIGHUP, &action, nullptr);
  // Ctrl-C also ends the `tee` that reads our messages. Unlike SIG_IGN, a handler is not passed on to other programs.
  if (handler_of(SIGPIPE) == SIG_DFL) std::signal(SIGPIPE, [](int /*signal*/) {});
  distributed::offer_to_stop();
}

void leave_stop_signals_to(int owner_process) {
  owner = owner_process;
  struct sigaction action{};
  action.sa_sigaction = end_if_from_owner;
  action.sa_flags = SA_RESTART | SA_SIGINFO;
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) sigaction(signal, &action, nullptr);
}

int distributed::stop_signal() { return std::max(caught.load(), launchers_stop_signal()); }

}  // namespace drawbar
