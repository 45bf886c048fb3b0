#include "engine/optimizers.hpp"

#include <ATen/ops/zeros.h>

#include <boost/algorithm/string/join.hpp>

#include "tensor/buffer.hpp"

namespace drawbar::engine {

Optimizers::Optimizers(std::vector<Group> groups, const std::optional<host::Choice>& scheduler, Parameters& parameters,
                       const Sharding& sharding, ProcessGroup world, at::Device device)
    : parameters_(&parameters),
      world_(std::move(world)),
      device_(device),
      groups_(std::move(groups)),
      scheduler_(scheduler) {
  for (const Group& group : groups_) optimizers_.emplace_back(group, parameters, device);
  std::vector<size_t> wanted_whole;
  for (size_t index = 0; index < parameters.size(); ++index) {
    if (optimizers_[group_of(index)].needs_whole(index)) wanted_whole.push_back(index);
  }
  whole_tensors_.emplace(wanted_whole, parameters, sharding, world_);
  for (const Slice& slice : whole_tensors_->slices()) optimizers_[group_of(slice.parameter)].hold(slice);
  schedule();
}

void Optimizers::schedule() {
  scheduled_.resize(groups_.size());
  for (size_t i = 0; i < groups_.size(); ++i) {
    scheduled_[i] = groups_[i].optimizer.options;
    if (groups_[i].read_options) groups_[i].read_options(scheduled_[i]);
    if (scheduler_) scheduler_->apply(updates_ + 1, static_cast<int64_t>(i), std::ssize(groups_), scheduled_[i]);
  }
}

void Optimizers::update(float gradient_scale) {
  ++updates_;
  size_t sum_count = 0;
  for (const OptimizerGroup& optimizer : optimizers_) sum_count += optimizer.sum_count();
  const at::Tensor sums = at::zeros({static_cast<int64_t>(sum_count)}, at::kDouble);

  const auto run_phase = [&](auto phase) {
    std::span<double> rest(sums.data_ptr<double>(), sum_count);
    for (size_t i = 0; i < optimizers_.size(); ++i) {
      const host::OptionView options(scheduled_[i]);
      const drawbar_step step{sizeof(drawbar_step), &host::services(),           updates_, options.get(),
                              gradient_scale,       tensor::abi_device(device_), nullptr};
      (optimizers_[i].*phase)(step, rest.first(optimizers_[i].sum_count()));
      rest = rest.subspan(optimizers_[i].sum_count());
    }
  };
  whole_tensors_->gather_gradients();
  if (sum_count > 0) {
    run_phase(&OptimizerGroup::measure);
    world_.all_reduce(sums, Reduction::sum, "optimizer sums");
  }
  run_phase(&OptimizerGroup::update);
  whole_tensors_->scatter_weights();
}

void Optimizers::adopt_edits() {
  for (size_t index = 0; index < parameters_->size(); ++index) {
    Parameter& parameter = (*parameters_)[index];
    if (parameter.adopt_edit()) optimizers_[group_of(index)].adopt_weights(parameter, index);
  }
}

double Optimizers::learning_rate(size_t group) const {
  const host::Option* rate = host::find_option(scheduled_[checked(group)], "lr");
  return rate != nullptr && rate->is_set ? rate->number : NAN;
}

void Optimizers::set_learning_rate(double rate, size_t group) {
  host::Option* option = host::find_option(groups_[checked(group)].optimizer.options, "lr");
  if (option == nullptr || std::isnan(learning_rate(group)))
    throw Error("set_learning_rate: the group's optimizer has no option \"lr\"");
  if (!std::isfinite(rate) || rate < 0) throw Error("set_learning_rate: the rate must be finite and not negative");
  option->number = rate;
  if (groups_[group].write_rate) groups_[group].write_rate(rate);
}

std::string Optimizers::summary() const {
  std::vector<std::string> names;
  for (const Group& group : groups_) {
    const std::string name = group.optimizer.label();
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  }
  return boost::join(names, " + ");
}

at::Tensor Optimizers::assemble(size_t parameter, const std::optional<std::string>& slot) const {
  at::Tensor whole = optimizers_[group_of(parameter)].primary_part(parameter, slot);
  world_.all_reduce(whole, Reduction::sum, slot.value_or("master") + " of " + (*parameters_)[parameter].name());
  return whole;
}

size_t Optimizers::checked(size_t group) const {
  if (group < groups_.size()) return group;
  throw Error("there is no parameter group " + std::to_string(group) + "; there are " + std::to_string(groups_.size()));
}

size_t Optimizers::group_of(size_t parameter) const {
  const auto owner =
      std::ranges::find_if(optimizers_, [&](const OptimizerGroup& group) { return group.has(parameter); });
  return static_cast<size_t>(owner - optimizers_.begin());
}

}  // namespace drawbar::engine
