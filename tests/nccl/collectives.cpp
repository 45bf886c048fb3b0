#include <algorithm>
#include <future>
#include <numeric>
#include <thread>

#include "device_array.hpp"
#include "simulated_gpu/runtime/test_hooks.hpp"
#include "transport.hpp"

namespace drawbar::test {
namespace {

// Checks every collective in one group. An array holds one part for each member, then as much room for results.
class CollectiveChecks {
 public:
  CollectiveChecks(const Transport& transport, drawbar_group* group, int gpu, int rank, int size, int64_t length)
      : transport_(&transport), group_(group), gpu_(gpu), rank_(rank), size_(size), length_(length) {}

  void run_all() const {
    const int64_t own = rank_ * length_;
    const auto sum = [&](int64_t at) {
      return (static_cast<float>(size_) * input(0, at)) + input(size_ * (size_ - 1) / 2, 0);
    };
    const auto own_sum = [&](int64_t at) { return sum(own + at); };
    const auto gathered = [&](int64_t at) { return input(at / length_, at); };
    check(DRAWBAR_ALL_REDUCE, {}, {0, whole()}, sum);
    check(DRAWBAR_BROADCAST, {}, {0, whole()}, [&](int64_t at) { return input(size_ - 1, at); });
    check(DRAWBAR_REDUCE_SCATTER, {0, whole()}, {own, length_}, own_sum);
    check(DRAWBAR_REDUCE_SCATTER, {0, whole()}, {whole(), length_}, own_sum);
    check(DRAWBAR_ALL_GATHER, {own, length_}, {0, whole()}, gathered);
    check(DRAWBAR_ALL_GATHER, {own, length_}, {whole(), whole()}, gathered);
    exchange();
  }

 private:
  struct Range {
    int64_t first = 0;
    int64_t count = 0;
  };

  static float input(int64_t rank, int64_t at) { return static_cast<float>((1000 * rank) + (at % 997)); }
  int64_t whole() const { return size_ * length_; }

  void check(int32_t kind, Range send, Range receive, const std::function<float(int64_t)>& result_at,
             const int64_t* send_counts = nullptr, const int64_t* receive_counts = nullptr) const {
    Floats expected(static_cast<size_t>(2 * whole()));
    std::ranges::generate(expected, [&, at = 0]() mutable { return input(rank_, at++); });
    const DeviceArray array(gpu_, expected);
    std::generate_n(expected.begin() + receive.first, receive.count, [&, at = 0]() mutable { return result_at(at++); });

    drawbar_collective collective =
        array.describe(kind, array.part(send.first, send.count), array.part(receive.first, receive.count));
    collective.root = size_ - 1;
    collective.send_counts = send_counts;
    collective.receive_counts = receive_counts;
    transport_->run(collective, group_);
    CHECK_MESSAGE(array.read() == expected, "kind ", kind, ", ", length_, " elements for each of ", size_, " ranks");
  }

  // Checks an all-to-all in which each message is empty, half a part or a whole part.
  void exchange() const {
    const auto count = [&](int from, int to) { return length_ * ((from + (2 * to) + 1) % 3) / 2; };
    std::vector<int64_t> out;
    std::vector<int64_t> in;
    Floats incoming;
    for (int member = 0; member < size_; ++member) {
      out.push_back(count(rank_, member));
      in.push_back(count(member, rank_));
      int64_t first = 0;
      for (int earlier = 0; earlier < rank_; ++earlier) first += count(member, earlier);
      for (int64_t at = 0; at < in.back(); ++at) incoming.push_back(input(member, first + at));
    }
    check(
        DRAWBAR_ALL_TO_ALL, {0, std::reduce(out.begin(), out.end())}, {whole(), std::ssize(incoming)},
        [&](int64_t at) { return incoming[static_cast<size_t>(at)]; }, out.data(), in.data());
  }

  const Transport* transport_;
  drawbar_group* group_;
  int gpu_;
  int rank_;
  int size_;
  int64_t length_;
};

TEST_CASE("every collective on device buffers is ordered with the caller's stream") {
  for (const int ranks : {1, 2, 3}) {
    on_ranks(ranks, [](const drawbar_world& world) {
      const Transport transport(world);
      for (const int64_t length : {0, 1, 40'001})
        CollectiveChecks(transport, nullptr, world.rank, world.rank, world.size, length).run_all();
    });
  }
}

TEST_CASE("collectives in sub-groups and nested sub-groups are ordered with the caller's stream") {
  on_ranks(4, [](const drawbar_world& world) {
    const Transport transport(world);
    const std::vector<int32_t> members = world.rank == 1 ? std::vector{1} : std::vector{0, 2, 3};
    const int rank = std::max(0, world.rank - 1);
    drawbar_group* part = transport.split(members);
    CollectiveChecks(transport, part, world.rank, rank, static_cast<int>(members.size()), 100).run_all();
    drawbar_group* smaller = transport.split(rank == 0 ? std::vector{0} : std::vector{1, 2}, part);
    CollectiveChecks(transport, smaller, world.rank, std::max(0, rank - 1), rank == 0 ? 1 : 2, 7).run_all();
    CollectiveChecks(transport, nullptr, world.rank, world.rank, 4, 7).run_all();
  });
}

TEST_CASE("starting a collective never waits for a rank, even to connect, and test reports it as unfinished") {
  on_ranks(2, [](const drawbar_world& world) {
    const Transport transport(world);
    const DeviceArray array(world.rank, {1, 2});
    if (world.rank == 1) await_signal(1);
    const drawbar_ticket ticket = transport.start(array.sum());
    if (world.rank == 0) CHECK_FALSE(transport.test(ticket));
    give_signal(1);
    while (!transport.test(ticket)) continue;
    CHECK(array.read() == Floats{2, 4});
  });
}

TEST_CASE("waiting for a collective on device buffers blocks the stream and not the host") {
  on_ranks(2, [](const drawbar_world& world) {
    const Transport transport(world);
    const DeviceArray array(world.rank, {1, 2});
    transport.run(array.sum());
    if (world.rank == 1) await_signal(1);
    const drawbar_ticket ticket = transport.start(array.sum());
    transport.wait(ticket);
    CHECK(transport.test(ticket));
    if (world.rank == 0) CHECK(cudaStreamQuery(array.stream()) == cudaErrorNotReady);
    give_signal(1);
    CHECK(array.read() == Floats{4, 8});
  });
}

TEST_CASE("process groups progress independently, even while the host makes no calls") {
  on_ranks(2, [](const drawbar_world& world) {
    const Transport transport(world);
    drawbar_group* other = transport.split({0, 1});
    const DeviceArray first(world.rank, {1});
    const DeviceArray second(world.rank, {10});
    if (world.rank == 0) {
      const drawbar_ticket early = transport.start(first.sum());
      const drawbar_ticket late = transport.start(second.sum(), other);
      await_signal(1);
      transport.wait(early);
      transport.wait(late, other);
    } else {
      transport.run(second.sum(), other);
      second.read();
      transport.run(first.sum());
    }
    CHECK(first.read() == Floats{2});
    CHECK(second.read() == Floats{20});
    give_signal(1);
  });
}

TEST_CASE("kernels are launched in the order of the calls, also if a rank is late to connect") {
  on_ranks(2, [](const drawbar_world& world) {
    Transport transport(600, 0);
    transport.join(world);
    drawbar_group* other = transport.split({0, 1});
    const DeviceArray first(world.rank, {1});
    const DeviceArray second(world.rank, {10});
    transport.run(second.sum(), other);
    second.read();
    const auto before = std::ssize(simulated_gpu_launches());
    if (world.rank == 1) std::this_thread::sleep_for(std::chrono::milliseconds(200));
    const drawbar_ticket early = transport.start(first.sum());
    transport.run(second.sum(), other);
    transport.wait(early);
    CHECK(first.read() == Floats{2});
    // Each collective is one kernel, since the comparison of signatures is off.
    const std::vector<long> launches = simulated_gpu_launches();
    CHECK(std::vector(launches.begin() + before, launches.end()) == std::vector<long>{0, 1});
  });
}

TEST_CASE("all collectives finish, even if there are more than a stream may have in flight") {
  on_ranks(2, [](const drawbar_world& world) {
    const Transport transport(world);
    const DeviceArray array(world.rank, Floats(301, 1));
    transport.run(array.sum());
    if (world.rank == 1) await_signal(1);
    drawbar_ticket last = 0;
    for (int64_t at = 0; at < 300; ++at) {
      last = transport.start(array.describe(DRAWBAR_ALL_REDUCE, {}, array.part(at, 2)));
    }
    give_signal(1);
    transport.wait(last);
    Floats expected(301, 8);
    expected.front() = expected.back() = 4;
    CHECK(array.read() == expected);
  });
}

TEST_CASE("collectives may be called from threads that have selected no CUDA device") {
  on_ranks(2, [](const drawbar_world& world) {
    const Transport transport(world);
    const DeviceArray array(world.rank, {3});
    const drawbar_ticket ticket = std::async(std::launch::async, [&] { return transport.start(array.sum()); }).get();
    std::async(std::launch::async, [&] { transport.wait(ticket); }).get();
    CHECK(array.read() == Floats{6});
  });
}

TEST_CASE("repeating a step's collectives allocates no more CUDA memory") {
  on_ranks(2, [](const drawbar_world& world) {
    const Transport transport(world);
    const DeviceArray array(world.rank, {1});
    const auto step = [&] {
      Floats on_host(5000, 1);
      transport.run(array.sum());
      array.read();
      transport.run(
          drawbar_describe(DRAWBAR_ALL_REDUCE, "host", {}, {on_host.data(), 5000, DRAWBAR_FP32, {DRAWBAR_CPU, 0}}));
      CHECK(on_host == Floats(5000, 2));
    };
    step();
    const long before = simulated_gpu_allocations();
    for (int repeat = 0; repeat < 10; ++repeat) step();
    CHECK(simulated_gpu_allocations() == before);
  });
}

TEST_CASE("a rank that exits first finishes the collectives that its stream waits for, without awaiting its peer") {
  on_ranks(2, [](const drawbar_world& world) {
    const DeviceArray array(world.rank, Floats(100'000, 1));
    {
      const Transport transport(world);
      transport.run(array.sum());
      array.read();
      if (world.rank == 1) {
        await_signal(1);
        std::this_thread::sleep_for(std::chrono::milliseconds(1200));  // longer than the shutdown's grace period
      }
      transport.run(array.sum());
      if (world.rank == 0) give_signal(1);
      if (world.rank == 1) await_signal(2);
    }
    give_signal(2);
    CHECK(array.read() == Floats(100'000, 4));
  });
}

}  // namespace
}  // namespace drawbar::test
