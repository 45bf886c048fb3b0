#include "engine/optimizers.hpp"

#include <ATen/ops/zeros.h>

#include <boost/algorithm/string/join.hpp>

#include "drawbar/util/log.hpp"
#include "tensor/buffer.hpp"
#include "tensor/device.hpp"
#include "tensor/messages.hpp"
#include "tensor/services.hpp"

namespace drawbar::engine {
namespace {

double rate_in(const host::Options& options) {
  const host::Option* rate = host::find_option(options, "lr");
  return rate != nullptr && rate->is_set ? rate->number : NAN;
}

}  // namespace

Optimizers::Optimizers(std::vector<Group> groups, const std::optional<host::Choice>& scheduler, Parameters& parameters,
                       const Catalog& catalog, const Sharding& sharding, ProcessGroup world)
    : parameters_(&parameters),
      sharding_(&sharding),
      world_(std::move(world)),
      groups_(std::move(groups)),
      scheduler_(scheduler),
      optimizer_of_(parameters.size()) {
  int64_t sum_count = 0;
  for (const Group& group : groups_) {
    OptimizerGroup& optimizer = optimizers_.emplace_back(group, parameters);
    for (const size_t index : group.parameters) optimizer_of_[index] = &optimizer;
    sum_count = std::max(sum_count, optimizer.sum_count());
  }
  sums_ = at::zeros({std::ssize(catalog.tensors()), tensor::largest_of(world_, sum_count, "optimizer sums")},
                    at::dtype(at::kDouble).device(parameters.device()));

  std::vector<Slice> slices = sharding.slices();
  for (const ReplicaGroup& replicas : catalog.replicas()) {
    std::vector<size_t> wanted = parameters.held_by(replicas);
    std::erase_if(wanted, [&](size_t index) { return !optimizer_of_[index]->needs_whole(index); });
    if (wanted.empty()) continue;
    whole_tensors_.emplace_back(wanted, parameters, replicas.group,
                                at::dtype(tensor::scalar_type(parameters.types().weight)).device(parameters.device()),
                                tensor::scalar_type(parameters.types().accumulation), slices);
  }
  for (OptimizerGroup& optimizer : optimizers_) optimizer.take_slices(slices);
  schedule();
}

void Optimizers::schedule() {
  read_client_options();
  scheduled_.clear();
  for (size_t group = 0; group < groups_.size(); ++group)
    scheduled_.push_back(scheduled(group, groups_[group].optimizer.options));
  for (const auto& [group, config_rate] : config_rates_) warn_if_ignored(group, config_rate);
}

host::Options Optimizers::scheduled(size_t group, host::Options options) const {
  if (scheduler_) scheduler_->apply(updates_ + 1, static_cast<int64_t>(group), std::ssize(groups_), options);
  return options;
}

// A rate that the program has changed in its own optimizer counts as one from set_learning_rate.
void Optimizers::read_client_options() {
  for (size_t group = 0; group < groups_.size(); ++group) {
    if (!groups_[group].read_options) continue;
    host::Options& options = groups_[group].optimizer.options;
    const double before = rate_in(options);
    groups_[group].read_options(options);
    if (std::isnan(before) || rate_in(options) == before) continue;
    config_rates_.try_emplace(group, before);
    program_rates_[std::to_string(group)] = rate_in(options);
  }
}

void Optimizers::warn_if_ignored(size_t group, double config_rate) const {
  host::Options options = groups_[group].optimizer.options;
  if (rate_in(options) == config_rate || learning_rate(group) == 0) return;
  host::find_option(options, "lr")->number = config_rate;
  if (rate_in(scheduled(group, options)) == learning_rate(group))
    util::warn("the scheduler has rates of its own, so the learning rate that the program has set has no effect");
}

const std::map<std::string, double>& Optimizers::program_rates() {
  read_client_options();
  return program_rates_;
}

void Optimizers::update(float gradient_scale) {
  ++updates_;
  const auto run_phase = [&](auto phase) {
    for (size_t i = 0; i < optimizers_.size(); ++i) {
      const host::OptionView options(scheduled_[i]);
      const drawbar_device device = tensor::abi_device(optimizers_[i].state().device());
      const drawbar_step step{
          sizeof(drawbar_step),          &tensor::services(), updates_, options.get(), gradient_scale, device,
          tensor::current_stream(device)};
      (optimizers_[i].*phase)(step, sums_);
    }
  };
  for (const WholeTensors& tensors : whole_tensors_) tensors.gather_gradients();
  for (OptimizerGroup& optimizer : optimizers_) optimizer.begin_update();
  if (sums_.numel() > 0) {
    sums_.zero_();
    run_phase(&OptimizerGroup::measure);
    world_.all_reduce(sums_, Reduction::sum, "optimizer sums");
  }
  run_phase(&OptimizerGroup::update);
  for (const WholeTensors& tensors : whole_tensors_) tensors.scatter_weights();
  for (Parameter& parameter : parameters_->trainable()) parameter.missed_updates += parameter.is_frozen ? 1 : 0;
}

void Optimizers::sync_user_edits() {
  for (size_t index = 0; index < parameters_->size(); ++index) {
    Parameter& parameter = (*parameters_)[index];
    if (!parameter.sync_user_edit()) continue;
    state_of(index).copy_weight_to_masters(index);
    for (const Slice& slice : sharding_->slices()) {
      if (slice.parameter == index) slice.weight.copy_(parameter.flat_weight().narrow(0, slice.offset, slice.count()));
    }
  }
}

double Optimizers::learning_rate(size_t group) const { return rate_in(scheduled_[checked(group)]); }

void Optimizers::set_learning_rate(double rate, size_t group) {
  host::Option* option = host::find_option(groups_[checked(group)].optimizer.options, "lr");
  if (option == nullptr || std::isnan(learning_rate(group)))
    throw Error("set_learning_rate: the group's optimizer has no option \"lr\"");
  if (!std::isfinite(rate) || rate < 0) throw Error("set_learning_rate: the rate must be finite and not negative");
  config_rates_.try_emplace(group, option->number);
  option->number = program_rates_[std::to_string(group)] = rate;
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

std::vector<StateShard> Optimizers::shards() const {
  std::vector<StateShard> all;
  for (const OptimizerGroup& optimizer : optimizers_)
    std::ranges::move(optimizer.state().shards(), std::back_inserter(all));
  return all;
}

void Optimizers::copy_masters_to_weights() {
  for (const OptimizerGroup& optimizer : optimizers_) optimizer.state().copy_masters_to_weights();
  for (const WholeTensors& tensors : whole_tensors_) tensors.scatter_weights();
}

void Optimizers::resume(int64_t updates, const std::map<std::string, double>& rates) {
  updates_ = updates;
  for (const auto& [group, rate] : config_rates_) set_learning_rate(rate, group);
  program_rates_.clear();
  for (size_t group = 0; group < groups_.size(); ++group) {
    if (const auto rate = rates.find(std::to_string(group)); rate != rates.end())
      set_learning_rate(rate->second, group);
  }
  schedule();
}

std::optional<std::string> Optimizers::opaque_group() const {
  const auto found =
      std::ranges::find_if(groups_, [](const Group& group) { return group.optimizer.instance != nullptr; });
  return found != groups_.end() ? std::optional(found->optimizer.origin) : std::nullopt;
}

size_t Optimizers::checked(size_t group) const {
  if (group < groups_.size()) return group;
  throw Error("there is no parameter group " + std::to_string(group) + "; there are " + std::to_string(groups_.size()));
}

}  // namespace drawbar::engine
