#include "engine/optimizer_group.hpp"

#include <ATen/ops/empty.h>

#include "drawbar/util/log.hpp"
#include "tensor/buffer.hpp"
#include "tensor/device.hpp"

namespace drawbar::engine {

OptimizerGroup::OptimizerGroup(const Group& group, const Parameters& parameters, tensor::Disk* disk)
    : parameters_(&parameters), optimizer_(group.optimizer), state_(optimizer_, parameters, group.parameters, disk) {
  if (!parameters.device().is_cpu() && !host::updates_on_gpu(group.optimizer.plugin)) {
    util::note(
        "the optimizer " + group.optimizer.plugin.name() +
        " runs on the CPU only, so its state stays in host memory, and gradients and weights are copied in each step");
  }
}

const std::vector<MasterSlice>& OptimizerGroup::make_masters(const std::vector<Slice>& slices) {
  const auto is_offloaded = [](const Slice& one) { return one.gradient.is_cpu() || tensor::is_on_disk(one.weight); };
  const bool is_on_cpu = !host::updates_on_gpu(optimizer_.choice().plugin) || std::ranges::any_of(slices, is_offloaded);
  return state_.allocate_masters(slices, is_on_cpu ? at::kCPU : parameters_->device());
}

void OptimizerGroup::View::set_weight(const at::Tensor& weight, const at::Tensor& master) {
  arrays[weight_array] = weight;
  arrays[master_array] = master.is_same(weight) ? at::Tensor() : master;
}

void OptimizerGroup::View::point_at(const std::vector<at::Tensor>& values) {
  const auto data_of = [](const at::Tensor& one) {
    return one.defined() ? static_cast<float*>(one.data_ptr()) : nullptr;
  };
  abi.gradient = tensor::buffer_of(values[gradient_array]);
  abi.weight = tensor::buffer_of(values[weight_array]);
  abi.master = data_of(values[abi.weight.type == DRAWBAR_FP32 ? weight_array : master_array]);
  slots.resize(values.size() - first_slot);
  std::transform(values.begin() + first_slot, values.end(), slots.begin(), data_of);
  abi.state = slots.data();
}

void OptimizerGroup::make_slots(const std::vector<MasterSlice>& slices, const std::vector<Range>& blocks,
                                const std::vector<int64_t>& totals) {
  std::vector<Range> ranges;
  std::unordered_set<size_t> seen;
  const auto add_view = [&](const Range& range) -> View& {
    ranges.push_back(range);
    View& view = views_.emplace_back(View{&(*parameters_)[range.parameter]});
    view.abi.struct_size = sizeof(drawbar_slice);
    view.abi.parameter = &view.parameter->whole_description();
    view.abi.offset = view.parameter->start_of_updates() + range.offset;
    view.abi.count = range.count;
    if (seen.insert(range.parameter).second) firsts_.push_back(&view);
    return view;
  };
  for (const MasterSlice& slice : slices) {
    View& view = add_view({slice.parameter, slice.offset, slice.count(), slice.is_primary});
    view.slice = slice;
    const at::Tensor& gradient = view.arrays[gradient_array] = tensor::staged_on(state_.device(), slice.gradient);
    view.set_weight(slice.staged, slice.master);
    view.abi.row_width = slice.rows.defined() ? view.parameter->tensor().size(1) : 0;
    slices_.push_back(&view);
    if (slice.rows.defined() || !gradient.is_same(slice.gradient)) fetched_.push_back(&view);
  }
  for (const Range& block : blocks) blocks_[{block.parameter, block.offset}] = &add_view(block);
  for (size_t i = 0; const std::vector<at::Tensor>& slots : state_.allocate_slots(ranges)) {
    View& view = views_[i++];
    view.arrays.insert(view.arrays.end(), slots.begin(), slots.end());
    uses_disk_ = uses_disk_ || std::ranges::any_of(view.arrays, tensor::is_on_disk);
    // `combine` needs the slots of a block before that is gathered.
    for (const Array array : {gradient_array, weight_array}) {
      if (!view.arrays[array].defined()) view.arrays[array] = at::empty({0});
    }
    view.point_at(view.arrays);
  }
  make_sums(ranges, totals);
}

void OptimizerGroup::make_sums(const std::vector<Range>& ranges, const std::vector<int64_t>& totals) {
  std::map<int64_t, std::vector<size_t>> by_sum_count;
  for (size_t i = 0; i < ranges.size(); ++i)
    by_sum_count[optimizer_.sum_count() + state_.needs(ranges[i].parameter).extra_sums].push_back(i);
  for (const auto& [sum_count, members] : by_sum_count) {
    std::vector<SliceSums::Source> sources;
    for (const size_t i : members) sources.push_back({totals[views_[i].parameter->local().id], ranges[i].is_primary});
    const SliceSums& sums = sums_.emplace_back(sources, sum_count, state_.device());
    for (size_t row = 0; const size_t i : members) views_[i].abi.sums = sums.of(row++);
  }
}

void OptimizerGroup::fetch_gradients() {
  bool has_copied = false;
  for (View* view : fetched_) {
    const Slice& slice = view->slice;
    if (slice.rows.defined()) {
      // A sparse gradient has other rows, and other memory, in each step.
      view->abi.gradient = tensor::buffer_of(view->arrays[gradient_array] = slice.gradient.to(state_.device()));
      view->abi.rows = slice.rows.const_data_ptr<int64_t>();
      view->abi.row_count = slice.rows.numel();
    } else {
      tensor::transfer(view->arrays[gradient_array], slice.gradient);
      has_copied = true;
    }
  }
  if (has_copied) tensor::wait_for(parameters_->device());
}

// A parameter that was frozen for a time has had fewer steps than the others. Each call also has a single weight dtype,
// so that a plugin may choose its kernel by the first slice.
void OptimizerGroup::for_each_batch(const Views& views, drawbar_step step, bool includes_frozen,
                                    const std::function<void(const drawbar_step&, const Views&)>& work) {
  std::map<std::pair<int64_t, at::ScalarType>, Views> batches;
  for (View* view : views) {  // NOLINT(misc-const-correctness): the lists do not take const ones
    const int64_t count = step.number - view->parameter->missed_updates;
    if (count > 0 && (includes_frozen || !view->parameter->step.is_skipped))
      batches[{count, view->parameter->weight_type()}].push_back(view);
  }
  for (const auto& [key, alike] : batches) {
    step.number = key.first;
    work(step, alike);
  }
}

void OptimizerGroup::run_on(const Views& views, Phase phase, const drawbar_step& step) const {
  for_each_batch(views, step, phase == Phase::evaluation, [&](const drawbar_step& own, const Views& alike) {
    uses_disk_ ? run_from_disk(alike, phase, own) : call_plugin(alike, phase, own);
  });
}

void OptimizerGroup::call_plugin(std::span<View* const> views, Phase phase, const drawbar_step& step) const {
  std::vector<const drawbar_slice*> slices(views.size());
  std::ranges::transform(views, slices.begin(), [](const View* view) { return &view->abi; });
  if (phase == Phase::measure) return optimizer_.measure(step, slices);
  phase == Phase::update ? optimizer_.update(step, slices) : optimizer_.write_evaluation_weights(step, slices);
}

// The plugin gets the same slices as in memory, so it computes the same bits.
void OptimizerGroup::run_from_disk(const Views& views, Phase phase, const drawbar_step& step) const {
  std::vector<tensor::Job> jobs;
  for (const View* view : views) {
    tensor::Job& job = jobs.emplace_back();
    for (const at::Tensor& array : view->arrays) job.push_back({array, true, phase != Phase::evaluation});
    job[gradient_array].writes = false;
    job[weight_array].writes = job[master_array].writes = phase != Phase::measure;
    job[weight_array].reads = !job[master_array].values.defined() || !tensor::is_on_disk(job[weight_array].values);
  }
  tensor::run_jobs(jobs, [&](size_t first, const std::vector<std::vector<at::Tensor>>& values) {
    for (size_t i = first; const std::vector<at::Tensor>& arrays : values) {
      // Rounding the master is quicker than reading the weight.
      if (!jobs[i][weight_array].reads) arrays[weight_array].copy_(arrays[master_array]);
      views[i++]->point_at(arrays);
    }
    call_plugin(std::span(views).subspan(first, values.size()), phase, step);
  });
}

void OptimizerGroup::run(Phase phase, const drawbar_step& step) {
  const auto is_away = [&](const View* view) { return view->slice.weight.device() != state_.device(); };
  if (phase == Phase::measure || std::ranges::none_of(slices_, is_away)) return run_on(slices_, phase, step);

  // The state or the weights are offloaded, so each chunk of weights is copied across while the next is updated.
  const int64_t chunk_size = uses_disk_ ? INT64_MAX : int64_t{1} << 22;
  for (auto next = slices_.begin(); next != slices_.end();) {
    Views chunk;
    for (int64_t count = 0; next != slices_.end() && count < chunk_size; ++next) {
      View& view = *chunk.emplace_back(*next);
      count += view.abi.count;
      if (view.slice.staged.device() == state_.device()) continue;
      view.arrays[weight_array] = view.slice.master.to(view.slice.weight.scalar_type());
      view.point_at(view.arrays);
    }
    run_on(chunk, phase, step);
    for (View* view : chunk) send_weight(*view, phase == Phase::evaluation);
  }
  tensor::wait_for(state_.device());
}

void OptimizerGroup::run(Phase phase, const drawbar_step& step, const std::vector<Block>& blocks) {
  Views views;
  std::vector<std::pair<at::Tensor, at::Tensor>> results;  // the gathered master, and the one that the plugin updates
  for (const Block& block : blocks) {
    View* view = views.emplace_back(blocks_.at({block.parameter, block.offset}));
    view->arrays[gradient_array] = block.gradient.to(state_.device());
    const at::Tensor master = block.master.to(state_.device());
    const at::Tensor weight = master.to(view->parameter->weight_type());
    const bool has_master = host::has_master(state_.needs(block.parameter), tensor::abi_type(weight.scalar_type()));
    view->set_weight(weight, results.emplace_back(block.master, has_master ? master : weight).second);
    view->point_at(view->arrays);
  }
  run_on(views, phase, step);
  for (const auto& [gathered, updated] : results) gathered.copy_(updated);
  for (View* view : views) std::fill_n(view->arrays.begin(), first_slot, at::Tensor());
}

void OptimizerGroup::send_weight(View& view, bool has_all_rows) {
  const MasterSlice& slice = view.slice;
  const at::Tensor updated = std::exchange(view.arrays[weight_array], slice.staged);
  if (updated.device() == slice.weight.device()) return;
  if (has_all_rows || !slice.rows.defined()) return tensor::transfer(slice.weight, updated);
  const std::array shape{slice.count() / view.abi.row_width, view.abi.row_width};
  const at::Tensor rows = slice.staged.view(shape).index_select(0, slice.rows).to(slice.weight.options());
  slice.weight.view(shape).index_copy_(0, tensor::upload(slice.rows, slice.weight.device()), rows);
}

void OptimizerGroup::clear_sums() const { std::ranges::for_each(sums_, &SliceSums::clear); }

void OptimizerGroup::write_sums(const at::Tensor& totals, const at::Tensor& model_totals) const {
  for (const SliceSums& sums : sums_) sums.write_to(totals, model_totals);
}

void OptimizerGroup::combine(const drawbar_step& step, const at::Tensor& totals) const {
  for (const SliceSums& sums : sums_) sums.read_from(totals);
  for_each_batch(firsts_, step, false, [&](const drawbar_step& own, const Views& alike) {
    for (const View* view : alike) optimizer_.combine(own, *view->abi.parameter, view->abi.sums, view->abi.state);
  });
}

}  // namespace drawbar::engine
