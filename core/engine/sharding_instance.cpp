#include "engine/sharding_instance.hpp"

#include <ATen/Parallel.h>

#include "drawbar/util/log.hpp"
#include "tensor/buffer.hpp"

namespace drawbar::engine {
namespace {

std::vector<ShardingHost::Planned> with_copies(const std::vector<size_t>& members, const Parameters& parameters,
                                               const Catalog& catalog) {
  std::vector<ShardingHost::Planned> planned;
  for (const size_t index : members) {
    for (const ReplicaGroup& replicas : catalog.replicas()) {
      if (&replicas.group == parameters[index].local().replicas) planned.push_back({index, replicas.copies});
    }
  }
  return planned;
}

}  // namespace

ShardingInstance::ShardingInstance(const StepSettings& settings, Parameters& parameters,
                                   const std::vector<size_t>& members, const Catalog& catalog, Units& units,
                                   const tensor::Communicator& world)
    : parameters_(&parameters),
      members_(members),
      is_frozen_(members[0] >= parameters.size()),
      types_(parameters.types_of(members[0])),
      host_(settings, parameters, with_copies(members, parameters, catalog), world, types_),
      instance_(settings.sharding),
      table_(instance_.plugin().table<drawbar_sharding>()) {
  for (const size_t index : members) {
    plan_indices_[index] = std::ssize(descriptions_);
    descriptions_.push_back(&parameters[index].description());
  }
  for (const ReplicaGroup& replicas : catalog.replicas()) add_set(replicas);
  add_units(units);
  plan_ = {sizeof(drawbar_plan),
           &host_.table(),
           &types_,
           descriptions_.data(),
           std::ssize(descriptions_),
           abi_sets_.data(),
           std::ssize(abi_sets_),
           abi_units_.data(),
           std::ssize(abi_units_),
           tensor::abi_device(parameters.device()),
           is_frozen_ ? 1 : 0};
  check(table_.plan(instance_.get(), &plan_));
  slices_ = host_.end_planning();
  for (const Set& set : sets_) check_claims(set);
}

void ShardingInstance::add_set(const ReplicaGroup& replicas) {
  std::vector<size_t> held;
  std::vector<int64_t> plan_indices;
  for (const size_t index : members_) {
    if ((*parameters_)[index].local().replicas != &replicas.group) continue;
    held.push_back(index);
    plan_indices.push_back(plan_indices_.at(index));
  }
  if (held.empty()) return;
  const tensor::Communicator first = replicas.communicator.duplicate();
  Set& set = sets_.emplace_back(
      Set{&replicas, held, plan_indices, {first}, {is_frozen_ ? first : replicas.communicator.duplicate()}});
  set.abi = {sizeof(drawbar_replicas), replicas.group.rank(), replicas.group.size(), set.plan_indices.data(),
             std::ssize(plan_indices), &set.gradient_channel, &set.weight_channel,   replicas.ranks.data()};
  abi_sets_.push_back(&set.abi);
}

void ShardingInstance::add_units(Units& units) {
  for (const Units::Entry& entry : units.entries()) {
    auto& [plan_indices, abi] = planned_units_.emplace_back();
    for (const size_t index : entry.parameters) {
      if (has(index)) plan_indices.push_back(plan_indices_.at(index));
    }
    abi = {sizeof(drawbar_unit), entry.name.c_str(), plan_indices.data(), std::ssize(plan_indices)};
    abi_units_.push_back(&abi);
  }
  if (table_.unit_enter == nullptr) return;
  if (abi_units_.empty())
    util::note("the model marks no units, so " + instance_.plugin().name() +
               " keeps all its weights whole on every rank");
  units.report_to({
      [this](size_t unit, bool in_backward) {
        check(table_.unit_enter(instance_.get(), static_cast<int64_t>(unit), in_backward ? 1 : 0));
      },
      [this](size_t unit) { check(table_.unit_exit(instance_.get(), static_cast<int64_t>(unit))); },
  });
}

void ShardingInstance::check_claims(const Set& set) const {
  const Parameters& parameters = *parameters_;
  for (const size_t index : set.parameters) {
    if (!parameters[index].is_placed())
      instance_.fail(DRAWBAR_FAILURE, "it did not place " + util::quote(parameters[index].name()));
  }
  const std::vector<SliceAddress> addresses = gather_addresses(slices_, set.parameters, set.replicas->group);
  if (const auto fault = find_coverage_fault(addresses, set.parameters, parameters))
    instance_.fail(DRAWBAR_FAILURE, *fault);
  // A rank's slices do not overlap, so with this many whole ones, every rank has every parameter whole.
  const auto is_whole = [&](const SliceAddress& address) {
    return address.count == parameters[address.parameter].count();
  };
  if (instance_.plugin().can(DRAWBAR_SHARDING_KEEPS_WHOLE_PARAMETERS) &&
      std::ranges::count_if(addresses, is_whole) != set.abi.size * set.abi.parameter_count) {
    instance_.fail(DRAWBAR_FAILURE,
                   "it declares that it keeps whole parameters, but not every rank claims each as one slice");
  }
}

void ShardingInstance::publish() {
  check(table_.publish(instance_.get()));
  // A large weight is copied by all threads together. The small ones are shared out among the threads.
  std::vector<Parameter*> small;
  for (const size_t index : members_) {
    Parameter& parameter = (*parameters_)[index];
    const bool is_small = parameters_->device().is_cpu() && parameter.count() <= Parameter::most_for_one_thread;
    is_small ? small.push_back(&parameter) : parameter.refresh();
  }
  at::parallel_for(0, std::ssize(small), 256, [&](int64_t begin, int64_t end) {
    std::for_each(small.begin() + begin, small.begin() + end, std::mem_fn(&Parameter::refresh));
  });
}

}  // namespace drawbar::engine
