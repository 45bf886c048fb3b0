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

void note_signal(int signal) {
  if (caught.exchange(signal) != 0) _exit(util::exit_by_signal + signal);
}

}  // namespace

void catch_stop_signals() {
  struct sigaction action{};
  action.sa_handler = note_signal;
  action.sa_flags = SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);
  distributed::offer_to_stop();
}

int distributed::stop_signal() { return std::max(caught.load(), launchers_stop_signal()); }

}  // namespace drawbar
