#include "engine/optimizers.hpp"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include "tensor/buffer.hpp"
#include "tensor/device.hpp"
#include "tensor/messages.hpp"

namespace drawbar::engine {
namespace {

// Sorts slices or blocks by their parameter's group in one pass, since there may be thousands of groups.
template <class Item>
std::map<size_t, std::vector<Item>> by_group(const std::vector<Item>& items, const std::vector<size_t>& group_of) {
  std::map<size_t, std::vector<Item>> sorted;
  for (const Item& item : items) sorted[group_of[item.parameter]].push_back(item);
  return sorted;
}

}  // namespace

Optimizers::Optimizers(const std::vector<Group>& groups, const StepSettings& settings, Parameters& parameters,
                       const Catalog& catalog, const std::vector<Slice>& slices, ProcessGroup world)
    : parameters_(&parameters),
      world_(std::move(world)),
      options_(groups, settings.scheduler),
      group_of_(parameters.size()) {
  for (const Group& group : groups) {
    for (const size_t index : group.parameters) group_of_[index] = optimizers_.size();
    const host::Optimizer& optimizer =
        optimizers_.emplace_back(group, parameters, settings.optimizer_disk.get()).optimizer();
    rounds_ = std::max(rounds_, optimizer.rounds());
    has_evaluation_weights_ = has_evaluation_weights_ || optimizer.has_evaluation_weights();
  }
  rounds_ = tensor::largest_of(world_, rounds_, "optimizer rounds");
  has_evaluation_weights_ = tensor::largest_of(world_, has_evaluation_weights_ ? 1 : 0, "evaluation weights") != 0;

  std::vector<MasterSlice> masters;
  auto slices_of = by_group(slices, group_of_);
  for (size_t group = 0; group < groups.size(); ++group)
    std::ranges::copy(optimizers_[group].make_masters(slices_of[group]), std::back_inserter(masters));
  gathered_ = settings.plan_blocks(*this, parameters, catalog, world_, masters);
  std::vector<Range> blocks;
  for (const auto& batch : gathered_) std::ranges::copy(batch->own(), std::back_inserter(blocks));

  const std::vector<int64_t> totals = lay_out_totals(catalog);
  auto masters_of = by_group(masters, group_of_);
  auto blocks_of = by_group(blocks, group_of_);
  for (size_t group = 0; group < groups.size(); ++group)
    optimizers_[group].make_slots(masters_of[group], blocks_of[group], totals);
}

// Returns where each global tensor's totals start. Only the ranks that hold it know how many it has.
std::vector<int64_t> Optimizers::lay_out_totals(const Catalog& catalog) {
  std::vector<int64_t> starts(catalog.tensors().size());
  for (size_t index = 0; index < parameters_->size(); ++index)
    starts[(*parameters_)[index].local().id] =
        optimizers_[group_of_[index]].optimizer().sum_count() + state_of(index).needs(index).extra_sums;
  world_.all_reduce(at::from_blob(starts.data(), {std::ssize(starts)}, at::kLong), Reduction::max, "optimizer sums");
  int64_t end = 0;
  for (int64_t& start : starts) start = std::exchange(end, end + start);

  for (size_t group = 0; group < optimizers_.size(); ++group) {
    const host::Optimizer& optimizer = optimizers_[group].optimizer();
    if (optimizer.model_state_count() == 0 || model_states_.contains(optimizer.state_schema())) continue;
    model_states_[optimizer.state_schema()] = {
        group, end, at::zeros({static_cast<int64_t>(optimizer.model_state_count())}, at::kDouble)};
    end += optimizer.sum_count();
  }
  totals_ = at::zeros({end}, at::dtype(at::kDouble).device(parameters_->device()));
  return starts;
}

const Optimizers::ModelState* Optimizers::model_state_of(size_t group) const {
  const auto found = model_states_.find(optimizers_[group].optimizer().state_schema());
  return found != model_states_.end() ? &found->second : nullptr;
}

at::Tensor Optimizers::model_totals_of(size_t group) const {
  const ModelState* state = model_state_of(group);
  if (state == nullptr) return totals_.narrow(0, 0, 0);
  return totals_.narrow(0, state->first_total, optimizers_[state->first_group].optimizer().sum_count());
}

void Optimizers::with_step(size_t group, int64_t round, float gradient_scale,
                           const std::function<void(const drawbar_step&)>& work) const {
  if (round >= optimizers_[group].optimizer().rounds() || options_.group(group).is_external) return;
  const host::OptionView options(options_.of(group));
  const drawbar_device device = tensor::abi_device(optimizers_[group].state().device());
  const ModelState* state = model_state_of(group);
  work({sizeof(drawbar_step), optimizers_[group].optimizer().choice().services, updates_, options.get(), gradient_scale,
        device, tensor::current_stream(device), round,
        state != nullptr ? state->values.const_data_ptr<double>() : nullptr});
}

void Optimizers::update(float gradient_scale) {
  ++updates_;
  for (OptimizerGroup& optimizer : optimizers_) optimizer.fetch_gradients();
  for (int64_t round = 0; round < rounds_; ++round) run_round(round, gradient_scale);
  run_phase(OptimizerGroup::Phase::update, 0, gradient_scale);
  if (external_update_) external_update_(gradient_scale);
  for (Parameter& parameter : parameters_->trainable()) parameter.missed_updates += parameter.step.is_skipped ? 1 : 0;
}

void Optimizers::run_round(int64_t round, float gradient_scale) {
  const auto for_each_group = [&](const auto& work) {
    for (size_t group = 0; group < optimizers_.size(); ++group)
      with_step(group, round, gradient_scale, [&](const drawbar_step& step) { work(group, step); });
  };
  if (totals_.numel() > 0) {
    totals_.zero_();
    for_each_group([&](size_t group, const drawbar_step& /*step*/) { optimizers_[group].clear_sums(); });
    run_phase(OptimizerGroup::Phase::measure, round, gradient_scale);
    for_each_group([&](size_t group, const drawbar_step& /*step*/) {
      optimizers_[group].write_sums(totals_, model_totals_of(group));
    });
    world_.all_reduce(totals_, Reduction::sum, "optimizer sums");
  }
  for_each_group([&](size_t group, const drawbar_step& step) {
    if (const ModelState* state = model_state_of(group); state != nullptr && state->first_group == group) {
      const at::Tensor totals = model_totals_of(group).cpu();
      optimizers_[group].optimizer().combine_model(step, totals.const_data_ptr<double>(),
                                                   state->values.data_ptr<double>());
    }
    optimizers_[group].combine(step, totals_);
  });
}

void Optimizers::run_phase(OptimizerGroup::Phase phase, int64_t round, float gradient_scale) {
  for (size_t group = 0; group < optimizers_.size(); ++group)
    with_step(group, round, gradient_scale, [&](const drawbar_step& step) { optimizers_[group].run(phase, step); });
  for (const auto& batch : gathered_) {
    const std::vector<Block> values = batch->gather();
    for (const auto& own : by_group(values, group_of_))
      with_step(own.first, round, gradient_scale,
                [&](const drawbar_step& step) { optimizers_[own.first].run(phase, step, own.second); });
    if (phase != OptimizerGroup::Phase::measure) batch->scatter(values);
  }
}

std::vector<StateShard> Optimizers::shards() const {
  std::vector<StateShard> all;
  for (const OptimizerGroup& optimizer : optimizers_)
    std::ranges::move(optimizer.state().shards(), std::back_inserter(all));
  return all;
}

std::map<std::string, at::Tensor> Optimizers::model_states() const {
  std::map<std::string, at::Tensor> states;
  for (const auto& [schema, state] : model_states_) states.emplace(schema, state.values);
  return states;
}

void Optimizers::copy_masters_to_weights() {
  for (const OptimizerGroup& optimizer : optimizers_)
    std::ranges::for_each(optimizer.state().masters(), &MasterSlice::copy_master_to_weight);
}

void Optimizers::resume(int64_t updates, const std::map<std::string, double>& rates) {
  updates_ = updates;
  options_.restore_program_rates(rates);
  schedule();
}

}  // namespace drawbar::engine
