#include "engine/optimizer_state.hpp"

#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include "tensor/buffer.hpp"
#include "tensor/device.hpp"

namespace drawbar::engine {

OptimizerState::OptimizerState(const host::Optimizer& optimizer, const Parameters& parameters,
                               const std::vector<size_t>& members)
    : optimizer_(&optimizer) {
  for (const size_t index : members)
    members_.emplace(index, Member{&parameters[index], optimizer.needs(parameters[index].whole_description())});
}

std::vector<drawbar_slot> OptimizerState::slots_of(size_t parameter) const {
  std::vector<drawbar_slot> used;
  for (size_t slot = 0; slot < optimizer_->slots().size(); ++slot) {
    if (host::uses_slot(needs(parameter), slot)) used.push_back(optimizer_->slots()[slot]);
  }
  return used;
}

void OptimizerState::allocate(const std::vector<Slice>& slices, at::Device device) {
  device_ = device;
  const std::vector<at::Tensor> masters =
      allocate_array(slices, 0, [](const Slice& slice) { return slice.weight.scalar_type() != at::kFloat; });
  for (size_t i = 0; i < slices.size(); ++i) {
    Member& member = members_.at(slices[i].parameter);
    member.entries.push_back(i);
    const at::Tensor weight = tensor::staged_on(device, slices[i].weight);
    entries_.push_back(
        {slices[i], member.parameter, weight, masters[i].defined() ? masters[i].copy_(weight) : weight, {}});
  }
  for (size_t slot = 0; slot < optimizer_->slots().size(); ++slot) allocate_slot(slices, slot);
}

void OptimizerState::allocate_slot(const std::vector<Slice>& slices, size_t slot) {
  const bool is_scalar = optimizer_->slots()[slot].extent == DRAWBAR_PER_PARAMETER;
  std::vector<at::Tensor> arrays = allocate_array(slices, slot + 1, [&](const Slice& slice) {
    return !is_scalar && host::uses_slot(needs(slice.parameter), slot);
  });
  for (const auto& [index, member] : members_) {
    if (!is_scalar || !host::uses_slot(member.needs, slot) || member.entries.empty()) continue;
    // The slices of one parameter share it.
    const at::Tensor scalar = at::zeros({1}, at::dtype(at::kFloat).device(device_));
    for (const size_t entry : member.entries) arrays[entry] = scalar;
  }
  for (size_t i = 0; i < entries_.size(); ++i) entries_[i].slots.push_back(arrays[i]);
}

// Zeros for each wanted slice. They are views of one array, so that many small tensors are read as fast as a large one.
std::vector<at::Tensor> OptimizerState::allocate_array(const std::vector<Slice>& slices, size_t array_number,
                                                       const std::function<bool(const Slice&)>& is_wanted) const {
  constexpr int64_t floats_in_line = 16;
  // Arrays that are read side by side would, at equal offsets, compete for the same sets of the caches.
  std::vector<int64_t> starts{static_cast<int64_t>(array_number) * 1297 * floats_in_line};
  for (const Slice& slice : slices)
    starts.push_back(starts.back() +
                     (is_wanted(slice) ? (slice.count() + floats_in_line - 1) / floats_in_line * floats_in_line : 0));
  const at::Tensor all = tensor::empty_with_huge_pages({starts.back()}, at::dtype(at::kFloat).device(device_)).zero_();
  std::vector<at::Tensor> parts(slices.size());
  for (size_t i = 0; i < slices.size(); ++i) {
    if (is_wanted(slices[i])) parts[i] = all.narrow(0, starts[i], slices[i].count());
  }
  return parts;
}

std::vector<StateShard> OptimizerState::shards() const {
  std::vector<StateShard> all;
  for (const Entry& entry : entries_) list_shards(entry, all);
  return all;
}

std::vector<StateShard> OptimizerState::shards_of(size_t parameter) const {
  std::vector<StateShard> own;
  for (const size_t entry : members_.at(parameter).entries) list_shards(entries_[entry], own);
  return own;
}

void OptimizerState::list_shards(const Entry& entry, std::vector<StateShard>& shards) const {
  const LocalTensor& local = entry.parameter->local();
  const Slice& slice = entry.slice;
  shards.push_back({&local, nullptr, optimizer_->state_schema(), slice.offset, entry.master, false, slice.is_primary});
  for (size_t slot = 0; slot < entry.slots.size(); ++slot) {
    if (!entry.slots[slot].defined()) continue;
    const drawbar_slot& declared = optimizer_->slots()[slot];
    const bool is_scalar = declared.extent == DRAWBAR_PER_PARAMETER;
    // A scalar belongs to the owner of the global tensor's first element.
    const bool is_primary = slice.is_primary && (!is_scalar || local.start + slice.offset == 0);
    shards.push_back({&local, declared.name, optimizer_->state_schema(), is_scalar ? 0 : slice.offset,
                      entry.slots[slot], is_scalar, is_primary});
  }
}

void OptimizerState::copy_masters_to_weights() const {
  for (const Entry& entry : entries_) entry.slice.weight.copy_(entry.weight.copy_(entry.master));
}

void OptimizerState::copy_weight_to_masters(size_t parameter) const {
  for (const size_t index : members_.at(parameter).entries) {
    const Entry& entry = entries_[index];
    const at::Tensor edited =
        entry.parameter->flat_weight().narrow(0, entry.slice.offset, entry.slice.count()).to(device_);
    // Elements that were left alone keep the master's extra digits.
    entry.master.copy_(at::where(entry.master.to(edited.scalar_type()).eq(edited), entry.master, edited));
    entry.weight.copy_(edited);
    entry.slice.weight.copy_(edited);
  }
}

}  // namespace drawbar::engine
