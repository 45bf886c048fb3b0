#include "engine/sharding_host.hpp"

#include <ATen/ops/empty.h>
#include <malloc.h>

#include "tensor/buffer.hpp"
#include "tensor/device.hpp"
#include "tensor/disk.hpp"

namespace drawbar::engine {
namespace {

void expect(bool condition, const char* rule) {
  if (!condition) throw Error(std::string("the sharding plugin broke a rule: ") + rule);
}

}  // namespace

ShardingHost::ShardingHost(const StepSettings& settings, Parameters& parameters, std::vector<Planned> planned,
                           tensor::Communicator transport, const drawbar_types& types)
    : settings_(&settings),
      parameters_(&parameters),
      planned_(std::move(planned)),
      transport_(std::move(transport)),
      weight_type_(tensor::scalar_type(types.weight)),
      device_(parameters.device()),
      table_{
          .struct_size = sizeof(drawbar_sharding_host),
          .engine = handle(),
          .allocate = call<&ShardingHost::allocate>,
          .release = call<&ShardingHost::release>,
          .zero = call<&ShardingHost::zero>,
          .copy = call<&ShardingHost::copy>,
          .place_weight = call<&ShardingHost::place_weight>,
          .claim = call<&ShardingHost::claim>,
          .read_gradient = call<&ShardingHost::read_gradient>,
          .drop_gradient = call<&ShardingHost::drop_gradient>,
          .start = call<&ShardingHost::start>,
          .test = call<&ShardingHost::test>,
          .wait = call<&ShardingHost::wait>,
          .withdraw_weight = call<&ShardingHost::withdraw_weight>,
          .restore_weight = call<&ShardingHost::restore_weight>,
          .split = call<&ShardingHost::split>,
      } {}

std::vector<Slice> ShardingHost::end_planning() {
  is_planning_ = false;
  tensor::wait_for(device_);
  // The model's first memory goes back to the system before the optimizer's state is allocated.
  malloc_trim(0);
  return std::move(slices_);
}

void ShardingHost::allocate(drawbar_type type, int64_t count, int32_t memory, drawbar_buffer* buffer) {
  expect(count >= 0, "a count cannot be negative");
  const at::ScalarType scalar = tensor::scalar_type(type);
  const at::Tensor allocation = [&] {
    const auto on_host_or = [&](const std::shared_ptr<tensor::Disk>& disk) {
      return disk ? disk->zeros(count, scalar) : tensor::empty_on_host(count, scalar, device_);
    };
    if (memory == DRAWBAR_MEMORY_HOST) return on_host_or(nullptr);
    if (memory == DRAWBAR_MEMORY_OFFLOADED_GRADIENTS) return on_host_or(settings_->optimizer_disk);
    if (memory == DRAWBAR_MEMORY_OFFLOADED_WEIGHTS) return on_host_or(settings_->weight_disk);
    const at::TensorOptions options = at::dtype(scalar).device(device_);
    return memory == DRAWBAR_MEMORY_EXCHANGE ? tensor::empty_for_collectives(transport_, {count}, options)
                                             : at::empty({count}, options);
  }();
  *buffer = tensor::buffer_of(allocation);
  if (count > 0) allocations_[reinterpret_cast<uintptr_t>(buffer->data)] = allocation;
}

void ShardingHost::release(drawbar_buffer buffer) {
  expect(buffer.count == 0 || allocations_.erase(reinterpret_cast<uintptr_t>(buffer.data)) == 1,
         "only a buffer from allocate can be released, and only once");
}

void ShardingHost::zero(drawbar_buffer buffer) { tensor::zero(synced_tensor_of(buffer)); }

void ShardingHost::copy(drawbar_buffer to, drawbar_buffer from, int32_t add) {
  expect(to.count == from.count, "the two sides of a copy must have the same count");
  if (tensor::is_on_disk(tensor_of(to)) || tensor::is_on_disk(tensor_of(from)))
    return tensor::copy_values(synced_tensor_of(to), tensor_of(from), add != 0);
  tensor::transfer(from.device.type == DRAWBAR_CPU ? synced_tensor_of(to) : tensor_of(to), tensor_of(from), add != 0);
}

at::Tensor ShardingHost::checked_flat_weight(const Parameter& parameter, const drawbar_buffer& weight) const {
  const at::Tensor memory = memory_of(weight);
  expect(weight.count == parameter.count() && memory.scalar_type() == weight_type_ && memory.device() == device_,
         "a weight's home must have its count and the weight type, and lie beside the model");
  return memory.view(parameter.weight_type());
}

void ShardingHost::place_weight(int64_t parameter, drawbar_buffer weight) {
  Parameter& placed = parameter_with(parameter, 0, 0);
  expect(is_planning_ && !placed.is_placed(), "each weight is placed once, in plan");
  placed.place(checked_flat_weight(placed, weight));
  // glibc would keep the freed memory of the initial values, and so a rank would hold the whole model after all.
  if (placed.count() >= 1 << 18) malloc_trim(0);
}

void ShardingHost::withdraw_weight(int64_t parameter) {
  Parameter& withdrawn = parameter_with(parameter, 0, 0);
  expect(withdrawn.is_gathered(), "only a weight that has a home can be withdrawn");
  withdrawn.withdraw();
}

void ShardingHost::restore_weight(int64_t parameter, drawbar_buffer weight) {
  Parameter& restored = parameter_with(parameter, 0, 0);
  expect(restored.is_placed() && !restored.is_gathered(), "only a withdrawn weight can be restored");
  restored.restore(checked_flat_weight(restored, weight));
}

void ShardingHost::claim(const drawbar_claim* given) {
  const auto claim = host::read_sized<drawbar_claim>(given);
  Parameter& claimed = parameter_with(claim.parameter, claim.offset, claim.weight.count);
  const bool has_gradient = claimed.local().role != Role::frozen && claim.is_copy == 0;
  Slice slice{planned_[static_cast<size_t>(claim.parameter)].index, claim.offset, claim.primary != 0,
              tensor_of(claim.weight), has_gradient ? tensor_of(claim.gradient) : at::Tensor()};
  expect(is_planning_ && claimed.is_placed(), "slices are claimed in plan, after their weight is placed");
  expect((!has_gradient || slice.gradient.numel() == slice.count()) && slice.weight.scalar_type() == weight_type_,
         "a claim's buffers must have the same count, and its weight the weight type");
  expect(!has_gradient || (slice.gradient.is_floating_point() && slice.gradient.scalar_type() != at::kDouble),
         "a claim's gradient must be fp32, bf16 or fp16");
  slice.weight = slice.weight.view(claimed.weight_type());
  if (claim.is_copy != 0) return void(claimed.copied_ranges.emplace_back(slice.offset, slice.weight));
  if (slice.count() > 0) slices_.push_back(std::move(slice));
}

void ShardingHost::split(drawbar_channel* parent, const int32_t* members, int32_t count, drawbar_channel** channel) {
  expect(is_planning_ && count > 0, "a channel is split in plan, and has at least this rank");
  *channel = &channels_.emplace_back(parent->communicator.split({members, static_cast<size_t>(count)}));
}

void ShardingHost::read_gradient(int64_t parameter, int64_t offset, drawbar_buffer to, int32_t add) {
  StepState& step = parameter_with(parameter, offset, to.count).step;
  at::Tensor& gradient = step.gradient;
  const at::Tensor target = memory_of(to);
  if (!gradient.defined()) {
    if (add == 0) zero(to);
    return;
  }
  step.is_mixed = true;
  // The rows are summed in fp32, since one may occur thousands of times.
  if (gradient.is_sparse()) gradient = gradient.to(at::kFloat).to_dense();
  gradient = gradient.contiguous();
  at::Tensor range = gradient.view(-1).narrow(0, offset, to.count);
  if (const int copies = planned_[static_cast<size_t>(parameter)].copies; copies > 1) range = range.div(copies);
  // The gradient is rounded even if the model computed in fp32, so that it overflows as it would in 16 bits.
  const bool copy_rounds = add == 0 && target.scalar_type() == weight_type_;
  tensor::transfer(target, copy_rounds ? range : range.to(weight_type_), add != 0);
}

void ShardingHost::drop_gradient(int64_t parameter) {
  Parameter& dropped = parameter_with(parameter, 0, 0);
  dropped.step.gradient.reset();
  dropped.step.is_gradient_wanted = false;
}

void ShardingHost::start(drawbar_channel* channel, const drawbar_collective* given, drawbar_ticket* ticket) {
  const drawbar_collective collective = tensor::read_collective(given);
  const auto keep = [&](const drawbar_buffer& buffer) {
    if (buffer.count > 0 && buffer.device.type == DRAWBAR_CPU) tensor::wait_for(device_);
    return buffer.count > 0 ? memory_of(buffer) : at::Tensor();
  };
  std::array buffers{keep(collective.send), keep(collective.receive)};
  *ticket = channel->communicator.start(collective);
  channel->in_flight[*ticket] = std::move(buffers);
}

// NOLINTBEGIN(readability-convert-member-functions-to-static): `call` takes members
void ShardingHost::test(drawbar_channel* channel, drawbar_ticket ticket, int32_t* done) {
  *done = channel->communicator.test(ticket) ? 1 : 0;
  if (*done != 0) channel->in_flight.erase(ticket);
}

void ShardingHost::wait(drawbar_channel* channel, drawbar_ticket ticket) {
  channel->communicator.wait(ticket);
  channel->in_flight.erase(ticket);
}
// NOLINTEND(readability-convert-member-functions-to-static)

at::Tensor ShardingHost::tensor_of(const drawbar_buffer& buffer) const {
  if (buffer.count == 0) return at::empty({0}, at::dtype(tensor::scalar_type(buffer.type)).device(device_));
  constexpr const char* rule = "every buffer must lie within one from allocate, and have its type";
  const auto address = reinterpret_cast<uintptr_t>(buffer.data);
  const auto after = allocations_.upper_bound(address);
  expect(after != allocations_.begin(), rule);
  const auto& [start, allocation] = *std::prev(after);
  const auto first = static_cast<int64_t>((address - start) / allocation.itemsize());
  expect(buffer.count > 0 && buffer.count <= allocation.numel() - first &&
             buffer.type == tensor::abi_type(allocation.scalar_type()),
         rule);
  return allocation.narrow(0, first, buffer.count);
}

at::Tensor ShardingHost::memory_of(const drawbar_buffer& buffer) const {
  at::Tensor memory = tensor_of(buffer);
  expect(!tensor::is_on_disk(memory), "an offloaded buffer is only for zero, copy and claim");
  return memory;
}

// Waits for the GPU first, which may still be copying to or from this host memory.
at::Tensor ShardingHost::synced_tensor_of(const drawbar_buffer& buffer) const {
  if (buffer.device.type == DRAWBAR_CPU) tensor::wait_for(device_);
  return tensor_of(buffer);
}

Parameter& ShardingHost::parameter_with(int64_t index, int64_t offset, int64_t count) const {
  expect(index >= 0 && index < std::ssize(planned_), "a parameter index must be one of the plan's");
  Parameter& parameter = (*parameters_)[planned_[static_cast<size_t>(index)].index];
  expect(offset >= 0 && count >= 0 && count <= parameter.count() - offset, "a range must lie within its parameter");
  return parameter;
}

}  // namespace drawbar::engine
