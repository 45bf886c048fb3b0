#define DOCTEST_CONFIG_IMPLEMENT
#include <ATen/Parallel.h>

#include <cstdlib>
#include <iostream>
#include <thread>

#include "drawbar/util/log.hpp"
#include "support/check.hpp"

namespace drawbar::test {
namespace {

int failed_checks() { return doctest::detail::g_cs->numAssertsFailedCurrentTest_atomic; }

}  // namespace

launcher::Outcome outcome_on_ranks(int ranks, const std::function<void()>& body) {
  std::cout.flush();
  const auto checked_body = [&] {
    const int before = failed_checks();
    body();
    std::cout.flush();
    return failed_checks() > before ? 1 : 0;
  };
  return launcher::run_ranks(ranks, checked_body, std::chrono::minutes(2));
}

void on_ranks(int ranks, const std::function<void()>& body) {
  const launcher::Outcome outcome = outcome_on_ranks(ranks, body);
  CHECK_MESSAGE(outcome.exit_status == 0, "on ", ranks, " ranks: ", outcome.message);
}

bool eventually(const std::function<bool()>& condition) {
  for (int tries = 0; tries < 3000 && !condition(); ++tries) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  return condition();
}

int count_of(const std::string& part, const std::string& text) {
  int count = 0;
  for (size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

}  // namespace drawbar::test

int main(int argc, char** argv) {
  for (const char* name : {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "DRAWBAR_PLUGIN_PATH"})
    unsetenv(name);
  // Keeps MPI off the network.
  for (const auto& [name, value] : {std::pair{"MPIR_CVAR_CH4_NETMOD", "ucx"}, {"UCX_TLS", "self,sm"}})
    setenv(name, value, 1);
  // Ranks are forked from this process, so it must not start a thread pool.
  at::set_num_threads(1);
  drawbar::util::mute_notes();
  return doctest::Context(argc, argv).run();
}
