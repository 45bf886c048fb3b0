#include "engine/optimizer_group.hpp"

#include "drawbar/util/log.hpp"
#include "host/precision.hpp"
#include "tensor/buffer.hpp"
#include "tensor/device.hpp"

namespace drawbar::engine {
namespace {

drawbar_step earlier_by(int64_t updates, drawbar_step step) {
  step.number -= updates;
  return step;
}

}  // namespace

OptimizerGroup::OptimizerGroup(const Group& group, const Parameters& parameters)
    : optimizer_(group.optimizer),
      state_(optimizer_, parameters, group.parameters),
      model_device_(parameters.device()) {
  if (!model_device_.is_cpu() && !host::updates_on_gpu(group.optimizer.plugin)) {
    util::note(
        "the optimizer " + group.optimizer.plugin.name() +
        " runs on the CPU only, so its state stays in host memory, and gradients and weights are copied in each step");
  }
  for (const size_t index : group.parameters) {
    const Parameter& parameter = parameters[index];
    if (needs_whole(index) && (!parameter.local().is_whole() || parameter.layout == GradientLayout::lazy_sparse)) {
      throw InputError(optimizer_.choice().origin + ": the optimizer " + optimizer_.choice().plugin.name() +
                       " needs all of " + util::quote(parameter.name()) +
                       " at once, but it comes in parts; put it in a group with another optimizer");
    }
  }
}

void OptimizerGroup::take_slices(const std::vector<Slice>& slices) {
  std::vector<Slice> own;
  at::Device device = host::updates_on_gpu(optimizer_.choice().plugin) ? model_device_ : at::kCPU;
  for (const Slice& slice : slices) {
    if (!state_.has(slice.parameter)) continue;
    check_types(slice);
    if (slice.gradient.is_cpu() || slice.weight.is_cpu()) device = at::kCPU;
    own.push_back(slice);
  }
  state_.allocate(own, device);

  std::vector<SliceSums::Source> sources;
  for (const OptimizerState::Entry& entry : state_.entries())
    sources.push_back({static_cast<int64_t>(entry.parameter->local().id), entry.slice.is_primary});
  sums_ = SliceSums(sources, sum_count(), device);

  std::unordered_set<size_t> seen;
  for (const OptimizerState::Entry& entry : state_.entries())
    add_view(entry, seen.insert(entry.slice.parameter).second);
}

void OptimizerGroup::check_types(const Slice& slice) const {
  for (const drawbar_type type :
       {tensor::abi_type(slice.gradient.scalar_type()), tensor::abi_type(slice.weight.scalar_type())}) {
    if (optimizer_.takes(type)) continue;
    throw InputError(optimizer_.choice().origin + ": the optimizer " + optimizer_.choice().plugin.name() +
                     " does not take " + host::type_name(type) + "; choose another optimizer or precision");
  }
}

void OptimizerGroup::add_view(const OptimizerState::Entry& entry, bool is_first) {
  const Slice& slice = entry.slice;
  SliceView& view =
      views_.emplace_back(SliceView{&entry, tensor::staged_on(state_.device(), slice.gradient), is_first});
  for (const at::Tensor& slot : entry.slots) view.slots.push_back(slot.defined() ? slot.data_ptr<float>() : nullptr);
  view.abi = {sizeof(drawbar_slice),
              &entry.parameter->whole_description(),
              entry.parameter->local().start + slice.offset,
              slice.count(),
              tensor::buffer_of(view.gradient),
              entry.master.data_ptr<float>(),
              tensor::buffer_of(entry.weight),
              view.slots.data(),
              sums_.of(views_.size() - 1),
              slice.rows.defined() ? entry.parameter->tensor().size(1) : 0,
              nullptr,
              0};
  if (slice.rows.defined() || !view.gradient.is_same(slice.gradient)) fetched_.push_back(&view);
}

void OptimizerGroup::begin_update() {
  // The program's own optimizer counts its steps itself, and must be called once.
  const bool counts_itself = optimizer_.choice().instance != nullptr;
  lists_.clear();
  for (const SliceView& view : views_) {
    const Parameter& parameter = *view.entry->parameter;
    if (parameter.is_frozen) continue;
    SliceList& list = lists_[counts_itself ? 0 : parameter.missed_updates];
    list.views.push_back(&view);
    list.slices.push_back(&view.abi);
  }
  fetch_gradients();
}

void OptimizerGroup::fetch_gradients() {
  bool has_copied = false;
  for (SliceView* view : fetched_) {
    const Slice& slice = view->entry->slice;
    if (slice.rows.defined()) {
      // A sparse gradient has other rows, and other memory, in each step.
      view->gradient = slice.gradient.to(state_.device());
      view->abi.gradient = tensor::buffer_of(view->gradient);
      view->abi.rows = slice.rows.const_data_ptr<int64_t>();
      view->abi.row_count = slice.rows.numel();
    } else {
      tensor::transfer(view->gradient, slice.gradient);
      has_copied = true;
    }
  }
  if (has_copied) tensor::wait_for(model_device_);
}

void OptimizerGroup::measure(const drawbar_step& step, const at::Tensor& sums) {
  if (sum_count() == 0) return;
  sums_.clear();
  for (const auto& [missed, list] : lists_) optimizer_.measure(earlier_by(missed, step), list.slices);
  sums_.write_to(sums);
}

void OptimizerGroup::update(const drawbar_step& step, const at::Tensor& sums) {
  sums_.read_from(sums);
  for (const auto& [missed, list] : lists_) {
    const drawbar_step own = earlier_by(missed, step);
    for (const SliceView* view : list.views) {
      if (view->is_first) optimizer_.combine(own, *view->abi.parameter, view->abi.sums, view->abi.state);
    }
    state_.device() == model_device_ ? optimizer_.update(own, list.slices) : update_offloaded(own, list);
  }
}

// Each chunk of weights goes to the GPU while the CPU updates the next.
void OptimizerGroup::update_offloaded(const drawbar_step& step, const SliceList& list) {
  constexpr int64_t chunk = int64_t{1} << 22;
  for (size_t first = 0, end = 0; first < list.slices.size(); first = end) {
    for (int64_t count = 0; end < list.slices.size() && count < chunk; ++end) count += list.slices[end]->count;
    optimizer_.update(step, std::span(list.slices).subspan(first, end - first));
    for (size_t i = first; i < end; ++i) upload_weight(*list.views[i]);
  }
}

void OptimizerGroup::upload_weight(const SliceView& view) {
  const Slice& slice = view.entry->slice;
  const at::Tensor& updated = view.entry->weight;
  if (updated.is_same(slice.weight)) return;
  if (!slice.rows.defined()) return tensor::transfer(slice.weight, updated);
  const std::array shape{slice.count() / view.abi.row_width, view.abi.row_width};
  tensor::write_rows(slice.weight.view(shape), {slice.rows, updated.view(shape).index_select(0, slice.rows)});
}

}  // namespace drawbar::engine
