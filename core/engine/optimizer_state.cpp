#include "engine/optimizer_state.hpp"

#include <numeric>

#include "tensor/buffer.hpp"
#include "tensor/device.hpp"

namespace drawbar::engine {

MasterSlice MasterSlice::part(int64_t first, int64_t length) const {
  if (length == count()) return *this;
  const auto cut = [&](const at::Tensor& values) { return values.narrow(0, first - offset, length); };
  const at::Tensor own_weight = cut(weight);
  const at::Tensor own_staged = staged.is_same(weight) ? own_weight : cut(staged);
  return {{parameter, first, is_primary, own_weight, cut(gradient)},
          own_staged,
          master.is_same(staged) ? own_staged : cut(master)};
}

void MasterSlice::copy_master_to_weight() const {
  tensor::copy_values(staged, master);
  tensor::copy_values(weight, staged);
}

OptimizerState::OptimizerState(const host::Optimizer& optimizer, const Parameters& parameters,
                               const std::vector<size_t>& members, tensor::Disk* disk)
    : optimizer_(&optimizer), disk_(disk) {
  for (const size_t index : members)
    members_.emplace(index, Member{&parameters[index], optimizer.needs(parameters[index].whole_description())});
}

std::optional<std::vector<int64_t>> OptimizerState::own_shape(const Member& member, size_t slot) const {
  const int32_t extent = optimizer_->slots()[slot].extent;
  if (extent == DRAWBAR_PER_ELEMENT || (extent == DRAWBAR_PER_BLOCK && member.needs.alignment == 1))
    return member.parameter->is_updated_whole ? std::optional(member.parameter->local().whole_shape) : std::nullopt;
  const int64_t count = optimizer_->value_count(slot, member.needs, member.parameter->whole_description().count);
  return count > 1 ? std::vector{count} : std::vector<int64_t>();
}

std::map<std::string, std::optional<std::vector<int64_t>>> OptimizerState::slots_of(size_t parameter) const {
  std::map<std::string, std::optional<std::vector<int64_t>>> used;
  for (size_t slot = 0; slot < optimizer_->slots().size(); ++slot) {
    if (host::uses_slot(needs(parameter), slot))
      used[optimizer_->slots()[slot].name] = own_shape(members_.at(parameter), slot);
  }
  return used;
}

const std::vector<MasterSlice>& OptimizerState::allocate_masters(const std::vector<Slice>& slices, at::Device device) {
  device_ = disk_ != nullptr ? at::kCPU : device;
  std::vector<Range> ranges;
  for (const Slice& slice : slices) {
    const drawbar_type type = tensor::abi_type(slice.weight.scalar_type());
    const bool is_apart = type != DRAWBAR_FP32 && host::has_master(needs(slice.parameter), type);
    ranges.push_back({slice.parameter, slice.offset, is_apart ? slice.count() : 0, slice.is_primary});
  }
  const std::vector<at::Tensor> masters = allocate_array(ranges, DRAWBAR_FP32, 0, true);
  for (size_t i = 0; const Slice& slice : slices) {
    const at::Tensor& own_master = masters[i++];
    const at::Tensor staged = own_master.is_cuda() ? slice.weight : tensor::staged_on(device_, slice.weight);
    const at::Tensor master = own_master.defined() ? own_master : staged;
    tensor::copy_values(master, staged);
    masters_.push_back({slice, staged, master});
    Member& member = members_.at(slice.parameter);
    member.shards.push_back(
        {&member.parameter->local(), nullptr, optimizer_->state_schema(), slice.offset, master, slice.is_primary});
  }
  return masters_;
}

std::vector<std::vector<at::Tensor>> OptimizerState::allocate_slots(const std::vector<Range>& ranges) {
  std::vector<std::vector<at::Tensor>> slots(ranges.size());
  for (size_t slot = 0; slot < optimizer_->slots().size(); ++slot) {
    const drawbar_slot& declared = optimizer_->slots()[slot];
    // The ranges of one parameter share a per-parameter slot.
    const bool is_shared = declared.extent == DRAWBAR_PER_PARAMETER;
    std::map<size_t, size_t> first_range;
    std::vector<Range> of_values = ranges;
    for (size_t i = 0; Range& range : of_values) {
      const bool is_first = first_range.emplace(range.parameter, i++).second;
      range.count = is_shared && !is_first ? 0 : optimizer_->value_count(slot, needs(range.parameter), range.count);
    }
    const std::vector<at::Tensor> arrays =
        allocate_array(of_values, declared.type, slot + 1, declared.extent == DRAWBAR_PER_ELEMENT);
    for (size_t i = 0; i < ranges.size(); ++i) {
      const Range& range = ranges[i];
      const at::Tensor& values = slots[i].emplace_back(arrays[is_shared ? first_range.at(range.parameter) : i]);
      if (!values.defined()) continue;
      Member& member = members_.at(range.parameter);
      const auto shape = own_shape(member, slot);
      const int64_t first = range.offset + (shape ? member.parameter->start_of_updates() : 0);
      // A shared slot belongs to the owner of the global tensor's first element.
      member.shards.push_back({&member.parameter->local(), declared.name, optimizer_->state_schema(),
                               is_shared ? 0 : optimizer_->value_count(slot, member.needs, first), values,
                               range.is_primary && (!is_shared || first == 0), shape});
    }
  }
  return slots;
}

// Returns zeros for each range, or an undefined tensor if it is empty. In memory they are views of one array, so that
// many small tensors are read as fast as a large one.
std::vector<at::Tensor> OptimizerState::allocate_array(const std::vector<Range>& ranges, drawbar_type type,
                                                       size_t array_number, bool is_per_element) const {
  std::vector<at::Tensor> parts(ranges.size());
  std::vector<int64_t> counts(ranges.size());
  for (size_t i = 0; i < ranges.size(); ++i) {
    const bool is_lazy = members_.at(ranges[i].parameter).parameter->layout() == GradientLayout::lazy_sparse;
    if (disk_ != nullptr && is_per_element && !is_lazy && ranges[i].count > 0) {
      parts[i] = disk_->zeros(ranges[i].count, tensor::scalar_type(type));
    } else {
      counts[i] = ranges[i].count;
    }
  }
  const int64_t in_line = 64 / drawbar_type_bytes(type);
  // Arrays that are read side by side would, at equal offsets, compete for the same sets of the caches.
  // A small array gets a small gap, since thousands of small groups would waste gigabytes on it.
  const int64_t lines = std::reduce(counts.begin(), counts.end()) / in_line;
  std::vector<int64_t> starts{static_cast<int64_t>(array_number) * std::min<int64_t>(lines, 1297) * in_line};
  for (const int64_t count : counts) starts.push_back(starts.back() + ((count + in_line - 1) / in_line * in_line));
  const at::Tensor all =
      tensor::empty_with_huge_pages({starts.back()}, at::dtype(tensor::scalar_type(type)).device(device_)).zero_();
  for (size_t i = 0; i < counts.size(); ++i) {
    if (counts[i] > 0) parts[i] = all.narrow(0, starts[i], counts[i]);
  }
  return parts;
}

std::vector<StateShard> OptimizerState::shards() const {
  std::vector<StateShard> all;
  for (const auto& [index, member] : members_) all.insert(all.end(), member.shards.begin(), member.shards.end());
  return all;
}

}  // namespace drawbar::engine
