#include <ATen/ops/full.h>
#include <ATen/ops/stack.h>
#include <unistd.h>

#include <csignal>

#include "base/access.hpp"
#include "config/settings.hpp"
#include "distributed/world.hpp"
#include "support/check.hpp"
#include "support/models.hpp"
#include "support/scratch.hpp"
#include "tensor/buffer.hpp"
#include "tensor/communicator.hpp"

namespace drawbar::test::shm_test {
namespace {

using tensor::buffer_of;
using tensor::collective;

tensor::Communicator join(const std::string& params = "{}") {
  return distributed::join_world(
      config::resolve(config_with(0, "communication: {params: " + params + "}"), 1).communication);
}

at::Tensor stack_of(int ranks, const std::function<at::Tensor(int)>& part_of) {
  std::vector<at::Tensor> parts(static_cast<size_t>(ranks));
  std::ranges::generate(parts, [&, rank = 0]() mutable { return part_of(rank++); });
  return at::stack(parts);
}

// The lengths range from empty, past the limit of a one-round all-reduce, to several staging buffers.
constexpr std::array<int64_t, 5> lengths{0, 1, 129, 5003, 200'003};

TEST_CASE("every shm collective matches a local reference, also with more ranks than cores") {
  for (const int ranks : {1, 2, 3, 7}) {
    on_ranks(ranks, [&] {
      const ProcessGroup group = Access::group_on(join());
      const int rank = group.rank();
      for (const int64_t length : lengths) {
        CAPTURE(length);
        const auto part_of = [&](int member) { return summable({ranks, length}, member); };
        const at::Tensor all = stack_of(ranks, part_of);
        at::Tensor value = part_of(rank);
        group.all_reduce(value);
        CHECK(value.equal(all.sum(0)));
        group.broadcast(value = part_of(rank), ranks - 1);
        CHECK(value.equal(part_of(ranks - 1)));
        CHECK(group.all_gather(part_of(rank)).equal(all));
        CHECK(group.reduce_scatter(part_of(rank))[0].equal(all.sum(0)[rank]));

        const auto message = [&](int from, int to) {
          return noise({length * ((from + (2 * to)) % 3), 2}, (from * ranks) + to);
        };
        const auto received = group.all_to_all([&] {
          std::vector<at::Tensor> parts(static_cast<size_t>(ranks));
          std::ranges::generate(parts, [&, to = 0]() mutable { return message(rank, to++); });
          return parts;
        }());
        for (int from = 0; const at::Tensor& part : received) CHECK(part.equal(message(from++, rank)));
      }
    });
  }
}

TEST_CASE("buffers that shm allocates give the same results, also when only some ranks use them") {
  for (const int sharing_ranks : {1, 3}) {
    on_ranks(3, [&] {
      const tensor::Communicator world = join();
      const auto part_of = [](int member) { return summable({3, lengths.back()}, member); };
      const at::Tensor all = stack_of(3, part_of);
      const auto run = [&](int32_t kind, bool sends_own_row, bool receives_own_row) {
        at::Tensor data = part_of(world.rank());
        if (world.rank() < sharing_ranks) {
          const auto memory = world.allocate(DRAWBAR_FP32, data.numel(), {DRAWBAR_CPU, 0});
          data = tensor::wrap_memory(memory.get(), data.sizes(), data.options(), memory).copy_(data);
        }
        world.run(collective(kind, "", buffer_of(sends_own_row ? data[world.rank()] : data),
                             buffer_of(receives_own_row ? data[world.rank()] : data)));
        at::Tensor result = data.clone();
        data.fill_(-1);  // no peer may still be reading this buffer
        return result;
      };
      CHECK(run(DRAWBAR_ALL_REDUCE, false, false).equal(all.sum(0)));
      CHECK(run(DRAWBAR_BROADCAST, false, false).equal(all[0]));
      CHECK(run(DRAWBAR_REDUCE_SCATTER, false, true)[world.rank()].equal(all.sum(0)[world.rank()]));
      CHECK(run(DRAWBAR_ALL_GATHER, true, false).equal(all.diagonal().t()));
    });
  }
}

TEST_CASE("collectives whose long tags differ only at the end are reported as a mismatch") {
  const auto meet = [] {
    const ProcessGroup group = Access::group_on(join());
    group.barrier(std::string(200, 'x') + std::to_string(group.rank()));
  };
  CHECK(outcome_on_ranks(2, meet).message == has("the ranks called different collectives"));
}

TEST_CASE("shm sums 16-bit values in fp32, in rank order") {
  on_ranks(3, [] {
    const ProcessGroup group = Access::group_on(join());
    for (const at::ScalarType type : {at::kBFloat16, at::kHalf, at::kFloat}) {
      const auto part_of = [&](int member) { return noise({5003}, member).to(type); };
      const at::Tensor value = part_of(group.rank());
      group.all_reduce(value);
      CHECK(value.equal(part_of(0).to(at::kFloat).add(part_of(1)).add(part_of(2)).to(type)));
    }
  });
}

TEST_CASE("sub-groups rank their members in order, and strided tensors work in place") {
  on_ranks(5, [] {
    const ProcessGroup world = Access::group_on(join());
    const bool is_even = world.rank() % 2 == 0;
    const ProcessGroup half = world.split(world.rank() % 2);
    CHECK(half.rank() == world.rank() / 2);
    const at::Tensor table = at::full({4, 2}, world.rank(), at::kLong);
    half.all_reduce(table.select(1, 0), Reduction::max);
    half.all_reduce(table.select(1, 1), Reduction::min);
    CHECK(table[3][0].item<int>() == (is_even ? 4 : 3));
    CHECK(table[3][1].item<int>() == (is_even ? 0 : 1));
  });
}

TEST_CASE("waiting in one process group keeps the collectives of the others moving") {
  on_ranks(2, [] {
    const tensor::Communicator first = join();
    const tensor::Communicator second = first.duplicate();
    const at::Tensor value = at::full({lengths.back()}, 1.0);
    const drawbar_ticket ticket = first.start(collective(DRAWBAR_ALL_REDUCE, "", {}, buffer_of(value)));
    if (first.rank() == 1) first.wait(ticket);
    second.run(collective(DRAWBAR_BARRIER, ""));
    first.wait(ticket);
    CHECK(value.eq(2).all().item<bool>());
  });
}

TEST_CASE("ranks in different collectives get an error that names both") {
  const launcher::Outcome outcome = outcome_on_ranks(2, [] {
    const ProcessGroup group = Access::group_on(join());
    group.rank() == 0 ? group.barrier("epoch end") : group.all_reduce(noise({3}, 0), Reduction::sum, "accuracy");
  });
  CHECK(outcome.message == has("rank 0 is in barrier \"epoch end\", but rank 1 is in all-reduce \"accuracy\""));
}

TEST_CASE("a stalled rank is named at the timeout") {
  const launcher::Outcome outcome = outcome_on_ranks(2, [] {
    const ProcessGroup group = Access::group_on(join("{timeout_s: 2}"));
    if (group.rank() == 1) pause();
    group.barrier("epoch end");
  });
  CHECK(outcome.message == has("rank 0 waited for rank 1 in barrier \"epoch end\" until the timeout"));
}

TEST_CASE("shm's memory has no name, it opens no port, and it notices a killed rank without a launcher") {
  on_ranks(1, [] {
    setenv("WORLD_SIZE", "2", 1);
    setenv("LOCAL_WORLD_SIZE", "2", 1);
    const pid_t child = fork();
    setenv("RANK", child == 0 ? "1" : "0", 1);
    unsetenv("DRAWBAR_LAUNCHER_LINK");
    const auto count_sockets = [] {
      return std::ranges::count_if(std::filesystem::directory_iterator("/proc/self/fd"),
                                   [](const auto& entry) { return entry.is_socket(); });
    };
    const auto sockets_before = count_sockets();
    const ProcessGroup group = Access::group_on(join());
    if (child == 0) std::raise(SIGKILL);
    CHECK(count_sockets() == sockets_before);
    CHECK(read_text("/proc/self/maps") == has("/memfd:drawbar-shm (deleted)"));
    CHECK(message_of<PeerError>([&] { group.barrier(); }) == has("waited for rank 1"));
  });
}

}  // namespace
}  // namespace drawbar::test::shm_test
