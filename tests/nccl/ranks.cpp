#include "ranks.hpp"

// Included again for its implementation, since in a unity build another file may have included it first.
#define DOCTEST_CONFIG_IMPLEMENT
#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include <doctest/doctest.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
#include <iostream>
#include <map>
#include <thread>

namespace drawbar::test {
namespace {

constexpr unsigned hang_timeout_seconds = 60;

struct SharedState {
  std::atomic<int32_t> departed_rank = -1;
  std::atomic<int> latest_signal = 0;
  std::atomic<bool> is_shared = false;
  std::array<std::byte, 1024> bytes{};
};

SharedState* shared_state = nullptr;

void await(const std::function<bool()>& condition) {
  while (!condition()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

drawbar_status share(const drawbar_world* world, void* bytes, int64_t count) {
  if (world->rank == 0) {
    std::memcpy(shared_state->bytes.data(), bytes, static_cast<size_t>(count));
    shared_state->is_shared = true;
  }
  await([] { return shared_state->is_shared.load(); });
  std::memcpy(bytes, shared_state->bytes.data(), static_cast<size_t>(count));
  return drawbar_ok();
}

int failed_checks() { return doctest::detail::g_cs->numAssertsFailedCurrentTest_atomic; }

[[noreturn]] void run_rank(int rank, int ranks, const std::function<void(drawbar_world)>& body) {
  alarm(hang_timeout_seconds);
  const int before = failed_checks();
  const auto departed_rank = [] { return shared_state->departed_rank.load(); };
  try {
    body({sizeof(drawbar_world), rank, ranks, rank, ranks, "test", departed_rank, {DRAWBAR_CUDA, rank}, share});
  } catch (const std::exception& error) {
    FAIL_CHECK("rank ", rank, " threw: ", std::string(error.what()));
  }
  std::cout.flush();
  _exit(failed_checks() > before ? 1 : 0);
}

}  // namespace

void on_ranks(int ranks, const std::function<void(drawbar_world)>& body) {
  void* memory = mmap(nullptr, sizeof(SharedState), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  REQUIRE(memory != MAP_FAILED);
  shared_state = new (memory) SharedState();
  std::cout.flush();
  std::map<pid_t, int> rank_of;
  for (int rank = 0; rank < ranks; ++rank) {
    const pid_t pid = fork();
    REQUIRE(pid >= 0);
    if (pid == 0) run_rank(rank, ranks, body);
    rank_of[pid] = rank;
  }
  for (int ended = 0; ended < ranks; ++ended) {
    int status = 0;
    const int rank = rank_of.at(wait(&status));
    if (ended == 0) shared_state->departed_rank = rank;
    CHECK_MESSAGE(status == 0, "rank ", rank, " of ", ranks);
  }
  munmap(memory, sizeof(SharedState));
}

void give_signal(int number) { shared_state->latest_signal = number; }

void await_signal(int number) {
  await([=] { return shared_state->latest_signal >= number; });
}

}  // namespace drawbar::test
