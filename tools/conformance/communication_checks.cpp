#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>

#include "base/access.hpp"
#include "conformance/check.hpp"
#include "distributed/world.hpp"
#include "drawbar/machine.hpp"
#include "drawbar/process_group.hpp"
#include "drawbar/world.hpp"
#include "tensor/buffer.hpp"
#include "tensor/communicator.hpp"

namespace drawbar::conformance {
namespace {

using tensor::buffer_of;
using tensor::collective;
using tensor::Communicator;

constexpr int64_t long_length = 150'001;

// Small whole numbers, whose sums are exact in every type.
at::Tensor numbers(int64_t count, at::ScalarType type, int seed) {
  const int64_t lowest = type == at::kByte ? 0 : -20;
  return at::empty({count}, at::kLong)
      .random_(lowest, 20, at::detail::createCPUGenerator(static_cast<uint64_t>(seed)))
      .to(type);
}

// Checks each collective on one group, with one dtype and one length for a rank's part.
class CollectiveChecks {
 public:
  CollectiveChecks(Communicator group, at::ScalarType type, int64_t length, bool uses_its_memory = false,
                   at::Device device = at::kCPU)
      : group_(std::move(group)), type_(type), length_(length), uses_its_memory_(uses_its_memory), device_(device) {
    std::vector<at::Tensor> inputs(static_cast<size_t>(group_.size()));
    std::ranges::generate(inputs, [&, member = 0]() mutable {
      return numbers(group_.size() * length, type, member++).view({group_.size(), length});
    });
    inputs_ = at::stack(inputs);
  }

  void run_all() const {
    for (const int32_t reduction : {DRAWBAR_SUM, DRAWBAR_MAX, DRAWBAR_MIN}) reduce(reduction);
    broadcast();
    gather();
    exchange();
  }

 private:
  at::Tensor buffer_with(const at::Tensor& values) const {
    const auto memory =
        uses_its_memory_ ? group_.allocate(tensor::abi_type(type_), values.numel(), {DRAWBAR_CPU, 0}) : nullptr;
    return memory ? tensor::wrap_memory(memory.get(), values.sizes(), values.options(), memory).copy_(values)
                  : values.clone(at::MemoryFormat::Contiguous).to(device_);
  }
  at::Tensor own_input() const { return buffer_with(inputs_[group_.rank()]); }

  void expect_result(const at::Tensor& actual, const at::Tensor& expected, const std::string& what) const {
    expect(actual.cpu().equal(expected.to(type_)),
           what + " of " + std::to_string(length_) + " " + c10::toString(type_) + " elements a rank is wrong");
  }

  void reduce(int32_t reduction) const {
    const at::Tensor extreme = reduction == DRAWBAR_MAX ? inputs_.amax(0) : inputs_.amin(0);
    const at::Tensor expected = reduction == DRAWBAR_SUM ? inputs_.sum(0) : extreme;
    const auto run = [&](int32_t kind, const at::Tensor& send, const at::Tensor& receive) {
      drawbar_collective request = collective(kind, "reduce", buffer_of(send), buffer_of(receive));
      request.reduction = reduction;
      group_.run(request);
      return receive;
    };
    const at::Tensor all = own_input();
    expect_result(run(DRAWBAR_ALL_REDUCE, all, all), expected, "an all-reduce");
    const at::Tensor parts = own_input();
    expect_result(run(DRAWBAR_REDUCE_SCATTER, parts, buffer_with(parts[0])), expected[group_.rank()],
                  "a reduce-scatter");
    expect_result(parts, inputs_[group_.rank()], "the send buffer after a reduce-scatter");
    expect_result(run(DRAWBAR_REDUCE_SCATTER, parts, parts[group_.rank()]), expected[group_.rank()],
                  "a reduce-scatter in place");
  }

  void broadcast() const {
    for (const int root : {0, group_.size() - 1}) {
      const at::Tensor data = own_input();
      drawbar_collective request = collective(DRAWBAR_BROADCAST, "broadcast", {}, buffer_of(data));
      request.root = root;
      group_.run(request);
      expect_result(data, inputs_[root], "a broadcast");
    }
  }

  void gather() const {
    for (const bool is_in_place : {false, true}) {
      const at::Tensor all = own_input();
      const at::Tensor own = is_in_place ? all[group_.rank()] : buffer_with(all[group_.rank()]);
      group_.run(collective(DRAWBAR_ALL_GATHER, "gather", buffer_of(own), buffer_of(all)));
      expect_result(all, inputs_.diagonal().t(), "an all-gather");
    }
  }

  void exchange() const {
    const auto message = [&](int from, int to) {
      return inputs_[from][to].narrow(0, 0, length_ * ((from + (2 * to) + 1) % 3) / 2);
    };
    std::vector<at::Tensor> outgoing;
    std::vector<at::Tensor> incoming;
    std::vector<int64_t> send_counts;
    std::vector<int64_t> receive_counts;
    for (int member = 0; member < group_.size(); ++member) {
      send_counts.push_back(outgoing.emplace_back(message(group_.rank(), member)).numel());
      receive_counts.push_back(incoming.emplace_back(message(member, group_.rank())).numel());
    }
    const at::Tensor sent = buffer_with(at::cat(outgoing));
    const at::Tensor received = buffer_with(at::cat(incoming).zero_());
    drawbar_collective request = collective(DRAWBAR_ALL_TO_ALL, "exchange", buffer_of(sent), buffer_of(received));
    request.send_counts = send_counts.data();
    request.receive_counts = receive_counts.data();
    group_.run(request);
    expect_result(received, at::cat(incoming), "an uneven all-to-all");
  }

  Communicator group_;
  at::ScalarType type_;
  int64_t length_;
  bool uses_its_memory_;
  at::Device device_;
  at::Tensor inputs_;  // indexed by rank, part and element
};

std::string check_collectives(const Communicator& world) {
  for (const int64_t length : {int64_t{0}, int64_t{1}, int64_t{129}, long_length})
    CollectiveChecks(world, at::kFloat, length).run_all();
  return "";
}

std::string check_element_types(const Communicator& world) {
  for (const at::ScalarType type : {at::kDouble, at::kBFloat16, at::kHalf, at::kInt, at::kLong, at::kByte}) {
    for (const int64_t length : {17, 3001}) CollectiveChecks(world, type, length).run_all();
  }
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16, at::kHalf}) {
    const at::Tensor values = numbers(1, type, 0).fill_(world.rank() == 1 ? HUGE_VAL : 1);
    Access::group_on(world).all_reduce(values);
    expect(values.isinf().item<bool>(), std::string("an inf is lost in a sum of ") + c10::toString(type));
  }
  return "";
}

std::string check_memory(const Communicator& world) {
  if (!world.allocate(DRAWBAR_FP32, 1, {DRAWBAR_CPU, 0})) return "it has none";
  CollectiveChecks(world, at::kFloat, long_length, true).run_all();
  CollectiveChecks(world, at::kFloat, long_length, world.rank() == 1).run_all();
  return "";
}

std::string check_groups(const Communicator& world) {
  const std::vector<int32_t> members = world.rank() == 1 ? std::vector{1} : std::vector{0, 2, 3};
  const Communicator part = world.split(members);
  CollectiveChecks(part, at::kFloat, 100 + part.size()).run_all();
  CollectiveChecks(part.split(part.rank() == 0 ? std::vector{0} : std::vector{1, 2}), at::kFloat, 7).run_all();
  CollectiveChecks(world, at::kFloat, 7).run_all();
  return "";
}

std::string check_agreement(const Communicator& world) {
  const auto sum = [&] {
    at::Tensor values =
        at::empty({5003}).normal_(0, 1, at::detail::createCPUGenerator(static_cast<uint64_t>(world.rank())));
    Access::group_on(world).all_reduce(values);
    return values;
  };
  const at::Tensor first = sum();
  const at::Tensor all = Access::group_on(world).all_gather(first);
  expect(all.equal(first.expand_as(all)), "the ranks got different bits from one all-reduce");
  expect(sum().equal(first), "a repeated all-reduce gave other bits");
  return "";
}

// Checks that groups progress independently. Rank 0 starts its all-reduces before a barrier in another group and rank 1
// after it. Rank 0 then waits in a second barrier, which must keep the all-reduces moving.
std::string check_independence(const Communicator& world) {
  const Communicator other = world.duplicate();
  const at::Tensor rows = numbers(3 * long_length, at::kFloat, 0).view({3, long_length});
  const at::Tensor expected = rows.mul(2);
  std::array<drawbar_ticket, 3> tickets{};
  const auto start_sums = [&] {
    for (int64_t row = 0; drawbar_ticket& ticket : tickets)
      ticket = world.start(collective(DRAWBAR_ALL_REDUCE, "sum", {}, buffer_of(rows[row++])));
  };
  if (world.rank() == 0) {
    start_sums();
    expect(!world.test(tickets[0]), "a ticket is done before the other rank has started");
  }
  other.run(collective(DRAWBAR_BARRIER, "first"));
  if (world.rank() == 1) {
    start_sums();
    while (!world.test(tickets.back())) continue;
  }
  other.run(collective(DRAWBAR_BARRIER, "second"));
  for (const drawbar_ticket ticket : tickets) world.wait(ticket);
  expect(rows.equal(expected), "all-reduces that were under way together are wrong");
  return "";
}

std::optional<std::string> failure_of_barrier(const Communicator& world, const char* tag) {
  try {
    world.run(collective(DRAWBAR_BARRIER, tag));
  } catch (const Error& error) {
    return error.what();
  }
  return std::nullopt;
}

std::string check_mismatch(const Communicator& world) {
  const std::optional<std::string> message = failure_of_barrier(world, world.rank() == 0 ? "apples" : "pears");
  expect(message.has_value(), "two barriers with different tags passed as one");
  expect(message->find("apples") != std::string::npos && message->find("pears") != std::string::npos,
         "the error does not name both tags: " + *message);
  return "";
}

std::string check_departure(const Communicator& world) {
  world.run(collective(DRAWBAR_BARRIER, "all here"));
  if (world.rank() == 0)
    expect(failure_of_barrier(world, "alone").has_value(), "a barrier passed without the rank that had left");
  return "";
}

// A transport for GPUs may need one for each rank.
Communicator join(const host::Choice& choice, drawbar_device device = {DRAWBAR_CPU, 0}) {
  if (choice.plugin.can(DRAWBAR_TAKES_CUDA) && gpu_count() > 0 && gpu_count() < world_size())
    throw Skipped("not run on " + std::to_string(world_size()) + " ranks, for want of as many GPUs");
  return distributed::join_world(choice, device);
}

}  // namespace

Check communication_gpu_check(const Subject& subject) {
  const auto run = [=] {
    const drawbar_device gpu = gpu_or_skip();
    const Communicator world = join(subject.choice(), gpu);
    for (const at::ScalarType type : {at::kFloat, at::kBFloat16, at::kLong}) {
      for (const int64_t length : {int64_t{0}, int64_t{129}, long_length})
        CollectiveChecks(world, type, length, false, tensor::torch_device(gpu)).run_all();
    }
    return "";
  };
  return {"gpu",
          "each collective matches the reference on a GPU's buffers",
          "start after collective->stream, and make that stream wait in `wait`",
          run,
          {2}};
}

std::vector<Check> communication_checks(const Subject& subject) {
  const auto on = [&](std::string (*check)(const Communicator&)) {
    return [=] { return check(join(subject.choice())); };
  };
  return {
      {"collectives",
       "each matches a local reference, from empty to large",
       "compare that collective with its description in abi/communication.h",
       on(check_collectives),
       {1, 2, 3},
       true},
      options_check(subject,
                    [](const host::Choice& choice) {
                      CollectiveChecks(distributed::join_world(choice), at::kFloat, 7).run_all();
                    }),
      {"types",
       "so they do in every type",
       "reduce each type as what it is, and let inf through",
       on(check_element_types),
       {3}},
      {"memory",
       "so they do on memory from its own allocator",
       "some ranks may pass allocated buffers while others pass their own",
       on(check_memory),
       {3}},
      {"groups",
       "so they do in groups and groups of groups",
       "a member's new rank is its place in `members`, which are ranks of the parent",
       on(check_groups),
       {4}},
      {"agreement",
       "a sum has the same bits on all ranks and in a repeat",
       "add in one fixed order, whichever rank does it",
       on(check_agreement),
       {3}},
      {"independence",
       "start never waits, and a wait keeps other groups moving",
       "only queue the work in start, and move every group on in test and wait",
       on(check_independence),
       {2}},
      {"mismatch",
       "different tags give an error that names both",
       "send the tag with the data, and compare it",
       on(check_mismatch),
       {2}},
      {"departure",
       "a rank's end is an error for the others, not a hang",
       "notice a closed connection or poll world->departed_rank, and return DRAWBAR_PEER_FAILURE",
       on(check_departure),
       {2}},
  };
}

}  // namespace drawbar::conformance
