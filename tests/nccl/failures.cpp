#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>

#include "device_array.hpp"
#include "simulated_gpu/runtime/test_hooks.hpp"
#include "transport.hpp"

namespace drawbar::test {
namespace {

void check_failure(const Failure& failure, int32_t code, const std::string& part) {
  CHECK_MESSAGE(failure.code == code, failure.message);
  CHECK_MESSAGE(failure.message.find(part) != std::string::npos, failure.message);
}

// The host blocks outside the plugin, on a stream that waits for the collective, and only then calls again.
Failure failure_after(const Transport& transport, const DeviceArray& array, const drawbar_collective& collective) {
  return failure_of([&] {
    const drawbar_ticket ticket = transport.start(collective);
    transport.wait(ticket);
    array.read();
    transport.test(ticket);
  });
}

// Runs a first collective. Until one has connected the ranks, `wait` blocks inside the plugin instead of on the stream.
void connect(const Transport& transport, const DeviceArray& array, drawbar_group* group = nullptr) {
  transport.run(array.sum(), group);
  array.read();
}

TEST_CASE("a dead peer unblocks the streams of all groups, and the error names it") {
  on_ranks(2, [](const drawbar_world& world) {
    const Transport transport(world);
    drawbar_group* other = transport.split({0, 1});
    const DeviceArray array(world.rank, {1});
    connect(transport, array);
    connect(transport, array, other);
    if (world.rank == 1) {
      await_signal(1);
      _exit(0);
    }
    transport.run(array.sum());
    transport.run(array.sum(), other);
    give_signal(1);
    array.read();
    check_failure(failure_of([&] { transport.barrier(); }), DRAWBAR_PEER_FAILURE,
                  "rank 0 waited for rank 1 in all-reduce \"numbers\"");
  });
}

TEST_CASE("a peer that exits before it joins is named in the error") {
  on_ranks(2, [](const drawbar_world& world) {
    if (world.rank == 1) return;
    check_failure(failure_of([&] { const Transport transport(world); }), DRAWBAR_PEER_FAILURE,
                  "rank 1 in making a group, but that rank has ended");
  });
}

TEST_CASE("a rank's exit does not disturb a group that it is not in") {
  on_ranks(3, [](const drawbar_world& world) {
    const Transport transport(world);
    drawbar_group* pair = transport.split(world.rank == 2 ? std::vector{2} : std::vector{0, 1});
    if (world.rank == 2) {
      await_signal(1);
      _exit(0);
    }
    transport.barrier(pair);
    give_signal(1);
    if (world.rank == 1) usleep(1'500'000);  // longer than the grace for a rank that has ended
    transport.barrier(pair);
  });
}

TEST_CASE("waiting for a stalled peer fails at the timeout") {
  on_ranks(2, [](const drawbar_world& world) {
    Transport transport(world.rank == 0 ? 2 : 600);
    // Rank 0's clock starts only when both have loaded the plugin.
    if (world.rank == 1) give_signal(1);
    await_signal(1);
    transport.join(world);
    const DeviceArray array(world.rank, {1});
    connect(transport, array);
    if (world.rank == 1) return await_signal(2);
    check_failure(failure_after(transport, array, array.sum()), DRAWBAR_FAILURE,
                  "until the timeout; raise communication.params.timeout_s");
    give_signal(2);
  });
}

TEST_CASE("an asynchronous NCCL error unblocks the stream, and every later call reports it") {
  on_ranks(2, [](const drawbar_world& world) {
    const Transport transport(world);
    const DeviceArray array(world.rank, {1});
    connect(transport, array);
    if (world.rank == 1) return await_signal(1);
    const drawbar_ticket ticket = transport.start(array.sum());
    transport.wait(ticket);
    simulated_gpu_break_links();
    array.read();
    check_failure(failure_of([&] { transport.test(ticket); }), DRAWBAR_FAILURE, "a link is broken");
    check_failure(failure_of([&] { transport.barrier(); }), DRAWBAR_FAILURE, "a link is broken");
    give_signal(1);
  });
}

TEST_CASE("ranks whose collectives differ in tag, size, dtype, reduction or kind both get an error that says so") {
  using Change = void (*)(drawbar_collective&);
  const std::array<std::pair<Change, const char*>, 5> differences{{
      {[](drawbar_collective& one) { one.tag = "others"; }, "all-reduce \"others\""},
      {[](drawbar_collective& one) { one.receive.count = 1; }, "(1 32-bit elements"},
      {[](drawbar_collective& one) { one.receive.type = DRAWBAR_INT32; }, "DLPack type 0"},
      {[](drawbar_collective& one) { one.reduction = DRAWBAR_MAX; }, "max"},
      {[](drawbar_collective& one) { one.kind = DRAWBAR_BROADCAST; }, "broadcast"},
  }};
  for (const auto& [change, part] : differences) {
    on_ranks(2, [&](const drawbar_world& world) {
      const Transport transport(world);
      const DeviceArray array(world.rank, {1, 2});
      connect(transport, array);
      drawbar_collective collective = array.sum();
      if (world.rank == 1) change(collective);
      const Failure failure = failure_after(transport, array, collective);
      check_failure(failure, DRAWBAR_FAILURE, "the ranks called different collectives");
      check_failure(failure, DRAWBAR_FAILURE, part);
    });
  }
}

TEST_CASE("ranks whose all-to-all counts do not match both get an error") {
  on_ranks(2, [](const drawbar_world& world) {
    const Transport transport(world);
    const DeviceArray array(world.rank, Floats(5));
    const std::array<int64_t, 2> out{1, 1};
    const std::array<int64_t, 2> in{1 + world.rank, 1};
    drawbar_collective collective = array.describe(DRAWBAR_ALL_TO_ALL, array.part(0, 2), array.part(2, 2 + world.rank));
    collective.send_counts = out.data();
    collective.receive_counts = in.data();
    check_failure(failure_after(transport, array, collective), DRAWBAR_FAILURE,
                  "rank 0 sends 1 elements to rank 1, which expects 2");
  });
}

TEST_CASE("an NCCL failure is printed if no later call is left to report it") {
  on_ranks(2, [](const drawbar_world& world) {
    std::FILE* printed = std::tmpfile();
    dup2(fileno(printed), STDERR_FILENO);
    const DeviceArray array(world.rank, {1});
    {
      const Transport transport(world);
      connect(transport, array);
      drawbar_collective collective = array.sum();
      if (world.rank == 1) {
        await_signal(1);
        collective.tag = "others";
        failure_after(transport, array, collective);
        return;
      }
      transport.run(collective);
      give_signal(1);
    }
    std::string text(500, '\0');
    CHECK(pread(fileno(printed), text.data(), text.size(), 0) > 0);
    CHECK(text.starts_with("error: nccl: the ranks called different collectives"));
  });
}

TEST_CASE("a buffer on another GPU is refused, and the group stays usable") {
  on_ranks(2, [](const drawbar_world& world) {
    const Transport transport(world);
    const DeviceArray array(3, {1});
    check_failure(failure_of([&] { transport.start(array.sum()); }), DRAWBAR_FAILURE, "must be on this rank's GPU");
    transport.barrier();
  });
}

TEST_CASE("two ranks on one GPU are told to use shm") {
  on_ranks(2, [](drawbar_world world) {
    world.device.index = 0;
    const Failure failure = failure_of([&] { const Transport transport(world); });
    check_failure(failure, DRAWBAR_BAD_INPUT, "two ranks are on one GPU");
    check_failure(failure, DRAWBAR_BAD_INPUT, "\"shm\"");
  });
}

TEST_CASE("a rank for which no GPU is left is told to use shm") {
  on_ranks(1, [](drawbar_world world) {
    setenv("SIMULATED_GPUS", "1", 1);
    world.device = {DRAWBAR_CPU, 0};
    world.local_rank = 1;
    const Failure failure = failure_of([&] { const Transport transport(world); });
    check_failure(failure, DRAWBAR_BAD_INPUT, "needs GPU 1, but sees only 1");
    check_failure(failure, DRAWBAR_BAD_INPUT, "\"shm\"");
  });
}

TEST_CASE("the nccl plugin's probe passes with a GPU, and says when there is none") {
  on_ranks(1, [](const drawbar_world&) {
    CHECK(nccl_plugin().probe().code == DRAWBAR_SUCCESS);
    setenv("SIMULATED_GPUS", "0", 1);
    const drawbar_status status = nccl_plugin().probe();
    check_failure({status.code, status.message}, DRAWBAR_BAD_INPUT, "no GPU");
  });
}

}  // namespace
}  // namespace drawbar::test
