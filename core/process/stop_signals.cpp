#include "process/stop_signals.hpp"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>

#include "drawbar/checkpoint.hpp"
#include "process/launcher_link.hpp"

namespace drawbar {
namespace {

std::atomic<int> caught = 0;

void note_signal(int signal) {
  if (caught.exchange(signal) != 0) _exit(process::exit_by_signal + signal);
}

}  // namespace

void catch_stop_signals() {
  struct sigaction action{};
  action.sa_handler = note_signal;
  action.sa_flags = SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);
  process::offer_to_stop();
}

int process::stop_signal() { return std::max(caught.load(), launchers_stop_signal()); }

}  // namespace drawbar
