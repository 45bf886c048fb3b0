#include "engine/optimizer_group.hpp"

#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include "host/precision.hpp"
#include "host/spelling.hpp"
#include "process/log.hpp"
#include "tensor/buffer.hpp"
#include "tensor/device.hpp"

namespace drawbar::engine {

using host::uses_slot;

// Weights on their way to a GPU are sent in portions of about this many elements, while the next is updated.
constexpr int64_t portion = int64_t{1} << 22;

OptimizerGroup::OptimizerGroup(const Group& group, const Parameters& parameters)
    : optimizer_(group.optimizer),
      model_device_(parameters.device()),
      device_(host::updates_on_gpu(group.optimizer.plugin) ? model_device_ : at::kCPU) {
  if (device_ != model_device_) {
    process::note(
        "the optimizer " + group.optimizer.plugin.name() +
        " runs on the CPU only, so its state stays in host memory, and gradients and weights are copied in each step");
  }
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

void OptimizerGroup::hold(const std::vector<Slice>& slices) {
  std::vector<Slice> own;
  std::ranges::copy_if(slices, std::back_inserter(own),
                       [&](const Slice& slice) { return members_.contains(slice.parameter); });
  std::vector<SliceSums::Source> sources;
  for (const Slice& slice : own) {
    if (slice.gradient.is_cpu() || slice.weight.is_cpu()) device_ = at::kCPU;
    sources.push_back({static_cast<int64_t>(members_.at(slice.parameter).parameter->holding().id), slice.is_primary});
  }
  sums_ = SliceSums(sources, sum_count(), device_);
  const std::vector<at::Tensor> masters =
      lay_out(own, 0, [](const Slice& slice) { return slice.weight.scalar_type() != at::kFloat; });
  std::vector<std::vector<at::Tensor>> states(own.size());
  for (size_t slot = 0; slot < optimizer_.slots().size(); ++slot) {
    const auto has_slot = [&](const Slice& slice) {
      return optimizer_.slots()[slot].extent == DRAWBAR_PER_ELEMENT &&
             uses_slot(members_.at(slice.parameter).needs, slot);
    };
    for (size_t i = 0; const at::Tensor& state : lay_out(own, slot + 1, has_slot)) states[i++].push_back(state);
  }
  for (size_t i = 0; i < own.size(); ++i) hold_one(own[i], masters[i], states[i]);
}

// Zeros for each wanted slice. They lie in a row, so that many small tensors are read as quickly as one large one.
std::vector<at::Tensor> OptimizerGroup::lay_out(const std::vector<Slice>& slices, size_t number,
                                                const std::function<bool(const Slice&)>& is_wanted) const {
  constexpr int64_t floats_in_line = 16;
  // Arrays that are read side by side would, at equal offsets, compete for the same sets of the caches.
  std::vector<int64_t> starts{static_cast<int64_t>(number) * 1297 * floats_in_line};
  for (const Slice& slice : slices)
    starts.push_back(starts.back() +
                     (is_wanted(slice) ? (slice.count() + floats_in_line - 1) / floats_in_line * floats_in_line : 0));
  const at::Tensor all = tensor::empty_for_good({starts.back()}, at::dtype(at::kFloat).device(device_)).zero_();
  std::vector<at::Tensor> parts(slices.size());
  for (size_t i = 0; i < slices.size(); ++i) {
    if (is_wanted(slices[i])) parts[i] = all.narrow(0, starts[i], slices[i].count());
  }
  return parts;
}

void OptimizerGroup::hold_one(const Slice& slice, const at::Tensor& master, const std::vector<at::Tensor>& states) {
  Member& member = members_.at(slice.parameter);
  for (const drawbar_type type :
       {tensor::abi_type(slice.gradient.scalar_type()), tensor::abi_type(slice.weight.scalar_type())}) {
    if (optimizer_.takes(type)) continue;
    throw InputError(optimizer_.choice().origin + ": the optimizer " + optimizer_.choice().plugin.name() +
                     " does not take " + host::type_name(type) + "; choose another optimizer or precision");
  }
  const auto within_reach = [&](const at::Tensor& values) {
    return values.device() == device_
               ? values
               : tensor::empty_on_host(values.numel(), values.scalar_type(), model_device_).copy_(values);
  };
  member.held.push_back(held_.size());
  member.state.resize(optimizer_.slots().size());
  Held& held = held_.emplace_back(Held{slice, within_reach(slice.gradient), within_reach(slice.weight), {}});
  held.master = master.defined() ? master.copy_(held.weight) : held.weight;
  for (size_t slot = 0; slot < optimizer_.slots().size(); ++slot) {
    const bool is_shared = optimizer_.slots()[slot].extent == DRAWBAR_PER_PARAMETER;
    if (is_shared && uses_slot(member.needs, slot) && !member.state[slot].defined())
      member.state[slot] = at::zeros({1}, held.master.options());
    const at::Tensor& state = is_shared ? member.state[slot] : states[slot];
    held.state.push_back(state);
    held.state_data.push_back(state.defined() ? state.data_ptr<float>() : nullptr);
  }
  held.view = {sizeof(drawbar_slice),
               &member.parameter->whole_description(),
               member.parameter->holding().start + slice.offset,
               slice.count(),
               tensor::buffer_of(held.gradient),
               held.master.data_ptr<float>(),
               tensor::buffer_of(held.weight),
               held.state_data.data(),
               sums_.of(views_.size()),
               slice.rows.defined() ? member.parameter->tensor().size(1) : 0,
               nullptr,
               0};
  views_.push_back(&held.view);
  if (member.held.size() == 1) combined_.push_back(&held.view);
  if (slice.rows.defined() || !held.gradient.is_same(slice.gradient)) fetched_.push_back(&held);
}

void OptimizerGroup::fetch_gradients() {
  bool has_copied = false;
  for (Held* held : fetched_) {
    if (held->slice.rows.defined()) {
      // A sparse gradient is another in each step.
      held->gradient = held->slice.gradient.to(device_);
      held->view.gradient = tensor::buffer_of(held->gradient);
      held->view.rows = held->slice.rows.const_data_ptr<int64_t>();
      held->view.row_count = held->slice.rows.numel();
    } else {
      tensor::transfer(held->gradient, held->slice.gradient);
      has_copied = true;
    }
  }
  if (has_copied) tensor::wait_for(model_device_);
}

void OptimizerGroup::measure(const drawbar_step& step, const at::Tensor& sums) {
  if (sum_count() == 0) return;
  sums_.clear();
  optimizer_.measure(step, views_);
  sums_.write_to(sums);
}

void OptimizerGroup::update(const drawbar_step& step, const at::Tensor& sums) {
  sums_.read_from(sums);
  for (const drawbar_slice* first : combined_) optimizer_.combine(step, *first->parameter, first->sums, first->state);
  if (device_ == model_device_) return optimizer_.update(step, views_);
  for (size_t first = 0, end = 0; first < held_.size(); first = end) {
    for (int64_t count = 0; end < held_.size() && count < portion; ++end) count += views_[end]->count;
    optimizer_.update(step, std::span(views_).subspan(first, end - first));
    for (size_t i = first; i < end; ++i) send_weights(held_[i]);
  }
}

void OptimizerGroup::send_weights(const Held& held) {
  if (held.weight.is_same(held.slice.weight)) return;
  if (!held.slice.rows.defined()) return tensor::transfer(held.slice.weight, held.weight);
  const std::array shape{held.slice.count() / held.view.row_width, held.view.row_width};
  tensor::write_rows(held.slice.weight.view(shape),
                     {held.slice.rows, held.weight.view(shape).index_select(0, held.slice.rows)});
}

void OptimizerGroup::adopt_weights(const Parameter& parameter, size_t index) {
  for (const size_t position : members_.at(index).held) {
    const Held& held = held_[position];
    const at::Tensor edited = parameter.home().narrow(0, held.slice.offset, held.slice.count()).to(device_);
    // Elements that were left alone keep the master's extra digits.
    held.master.copy_(at::where(held.master.to(edited.scalar_type()).eq(edited), held.master, edited));
    held.weight.copy_(edited);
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
  for (const Held& held : held_) held.slice.weight.copy_(held.weight.copy_(held.master));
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
  at::Tensor box =
      at::zeros(is_one_value ? at::IntArrayRef() : holding.tensor.sizes(), at::dtype(at::kFloat).device(device_));
  for (const size_t position : member.held) {
    const Held& held = held_[position];
    if (!held.slice.is_primary || (is_one_value && held.view.offset > 0)) continue;
    const at::Tensor& part = chosen ? held.state[*chosen] : held.master;
    box.view(-1).narrow(0, held.slice.offset, part.numel()).copy_(part);
  }
  if (is_one_value || holding.is_whole()) return box;
  at::Tensor whole = at::zeros(holding.whole_shape, box.options());
  holding.box_of(whole).copy_(box);
  return whole;
}

}  // namespace drawbar::engine
