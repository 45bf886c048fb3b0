#include "engine/optimizer_group.hpp"

#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include "host/precision.hpp"
#include "host/spelling.hpp"
#include "process/log.hpp"
#include "tensor/buffer.hpp"

namespace drawbar::engine {

using host::uses_slot;

OptimizerGroup::OptimizerGroup(const Group& group, const Parameters& parameters, at::Device device)
    : optimizer_(group.optimizer), floats_(at::dtype(at::kFloat).device(device)) {
  for (const size_t index : group.parameters) {
    const Parameter& parameter = parameters[index];
    members_.emplace(index, Member{&parameter, optimizer_.needs(parameter.whole_description())});
    if (needs_whole(index) && (!parameter.holding().is_whole() || parameter.route == Route::lazy_rows)) {
      throw InputError(optimizer_.choice().origin + ": the optimizer " + optimizer_.choice().plugin.name() +
                       " needs all of " + process::quote(parameter.name()) +
                       " at once, but it comes in parts; put it in a group with another optimizer");
    }
  }
}

void OptimizerGroup::hold(const Slice& slice) {
  Member& member = members_.at(slice.parameter);
  const drawbar_buffer gradient = tensor::buffer_of(slice.gradient);
  const drawbar_buffer weight = tensor::buffer_of(slice.weight);
  for (const drawbar_type type : {gradient.type, weight.type}) {
    if (optimizer_.takes(type)) continue;
    throw InputError(optimizer_.choice().origin + ": the optimizer " + optimizer_.choice().plugin.name() +
                     " does not take " + host::type_name(type) + "; choose another optimizer or precision");
  }
  member.held.push_back(held_.size());
  member.state.resize(optimizer_.slots().size());
  Held& held = held_.emplace_back(slice, weight.type == DRAWBAR_FP32
                                             ? slice.weight
                                             : tensor::empty_for_good({slice.count()}, floats_).copy_(slice.weight));
  for (size_t slot = 0; slot < optimizer_.slots().size(); ++slot) {
    const bool is_shared = optimizer_.slots()[slot].extent == DRAWBAR_PER_PARAMETER;
    at::Tensor state = member.state[slot];
    if (uses_slot(member.needs, slot) && !state.defined())
      state = tensor::empty_for_good({is_shared ? 1 : slice.count()}, floats_).zero_();
    if (is_shared) member.state[slot] = state;
    held.state.push_back(state);
    held.state_data.push_back(state.defined() ? state.data_ptr<float>() : nullptr);
  }
  held.sums.resize(optimizer_.sum_count());
  held.view = {sizeof(drawbar_slice),
               &member.parameter->whole_description(),
               member.parameter->holding().start + slice.offset,
               slice.count(),
               gradient,
               held.master.data_ptr<float>(),
               weight,
               held.state_data.data(),
               held.sums.data(),
               slice.rows.defined() ? member.parameter->tensor().size(1) : 0,
               nullptr,
               0};
  views_.push_back(&held.view);
}

std::span<double> OptimizerGroup::sums_of(const Member& member, const at::Tensor& sums) const {
  return {sums.data_ptr<double>() + (static_cast<int64_t>(member.parameter->holding().id) * sums.size(1)),
          optimizer_.sum_count()};
}

// A sparse gradient is another in each step.
void OptimizerGroup::show_rows() {
  for (Held& held : held_) {
    if (!held.slice.rows.defined()) continue;
    held.view.gradient = tensor::buffer_of(held.slice.gradient);
    held.view.rows = held.slice.rows.const_data_ptr<int64_t>();
    held.view.row_count = held.slice.rows.numel();
  }
}

void OptimizerGroup::measure(const drawbar_step& step, const at::Tensor& sums) {
  if (sum_count() == 0) return;
  show_rows();
  for (Held& held : held_) std::ranges::fill(held.sums, 0);
  optimizer_.measure(step, views_);
  for (const Held& held : held_) {
    if (!held.slice.is_primary) continue;
    const std::span<double> totals = sums_of(members_.at(held.slice.parameter), sums);
    std::ranges::transform(totals, held.sums, totals.begin(), std::plus());
  }
}

void OptimizerGroup::update(const drawbar_step& step, const at::Tensor& sums) {
  show_rows();
  for (const auto& [index, member] : members_) {
    if (member.held.empty()) continue;
    const std::span<double> totals = sums_of(member, sums);
    for (const size_t held : member.held) std::ranges::copy(totals, held_[held].sums.begin());
    optimizer_.combine(step, member.parameter->whole_description(), totals.data(),
                       held_[member.held[0]].state_data.data());
  }
  optimizer_.update(step, views_);
}

void OptimizerGroup::adopt_weights(const Parameter& parameter, size_t index) {
  for (const size_t position : members_.at(index).held) {
    const Held& held = held_[position];
    const at::Tensor edited = parameter.home().narrow(0, held.slice.offset, held.slice.count());
    // Elements that were left alone keep the master's extra digits.
    held.master.copy_(at::where(held.master.to(edited.scalar_type()).eq(edited), held.master, edited));
    held.slice.weight.copy_(edited);
  }
}

void OptimizerGroup::list_pieces(std::vector<StatePiece>& pieces) const {
  for (const Held& held : held_) {
    const Holding& holding = members_.at(held.slice.parameter).parameter->holding();
    checkpoint::Piece piece{holding.name(),    checkpoint::values_slot,
                            holding.offsets,   holding.tensor.sizes().vec(),
                            held.slice.offset, held.master};
    pieces.push_back({piece, held.slice.is_primary});
    piece.schema = optimizer_.state_schema();
    for (size_t slot = 0; slot < held.state.size(); ++slot) {
      piece.slot = std::string("state.") + optimizer_.slots()[slot].name;
      piece.values = held.state[slot];
      if (!piece.values.defined()) continue;
      const bool is_one_value = optimizer_.slots()[slot].extent == DRAWBAR_PER_PARAMETER;
      pieces.push_back(
          {is_one_value ? checkpoint::Piece{piece.tensor, piece.slot, {}, {}, 0, piece.values, piece.schema} : piece,
           held.slice.is_primary && (!is_one_value || held.view.offset == 0)});
    }
  }
}

void OptimizerGroup::write_weights_from_masters() const {
  for (const Held& held : held_) held.slice.weight.copy_(held.master);
}

at::Tensor OptimizerGroup::primary_part(size_t parameter, const std::optional<std::string>& slot) const {
  const Member& member = members_.at(parameter);
  std::vector<std::string> names;
  std::optional<size_t> chosen;
  for (size_t i = 0; i < optimizer_.slots().size(); ++i) {
    if (!uses_slot(member.needs, i)) continue;
    names.emplace_back(optimizer_.slots()[i].name);
    if (names.back() == slot) chosen = i;
  }
  if (slot && !chosen) {
    throw Error("the parameter " + process::quote(member.parameter->name()) + " has no optimizer state " +
                process::quote(*slot) + "; it has " + host::listed(names));
  }
  const bool is_one_value = chosen && optimizer_.slots()[*chosen].extent == DRAWBAR_PER_PARAMETER;
  const Holding& holding = member.parameter->holding();
  at::Tensor box = at::zeros(is_one_value ? at::IntArrayRef() : holding.tensor.sizes(), floats_);
  for (const size_t position : member.held) {
    const Held& held = held_[position];
    if (!held.slice.is_primary || (is_one_value && held.view.offset > 0)) continue;
    const at::Tensor& part = chosen ? held.state[*chosen] : held.master;
    box.view(-1).narrow(0, held.slice.offset, part.numel()).copy_(part);
  }
  if (is_one_value || holding.is_whole()) return box;
  at::Tensor whole = at::zeros(holding.whole_shape, floats_);
  holding.box_of(whole).copy_(box);
  return whole;
}

}  // namespace drawbar::engine
