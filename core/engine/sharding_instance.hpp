// One instance of the sharding plugin, and the plan that it has made for the parameters of one dtype.
#pragma once

#include "engine/sharding_host.hpp"
#include "engine/units.hpp"

namespace drawbar::engine {

class ShardingInstance {
 public:
  // Has the plugin make its plan, checks that plan across the ranks, and subscribes the plugin to the units' events.
  ShardingInstance(const StepSettings& settings, Parameters& parameters, const std::vector<size_t>& members,
                   const Catalog& catalog, Units& units, const tensor::Communicator& world);
  ShardingInstance(ShardingInstance&&) = delete;

  bool has(size_t parameter) const { return plan_indices_.contains(parameter); }
  const std::vector<Slice>& slices() const { return slices_; }

  // These are the events of abi/sharding.h.
  void backward_begin(bool first, bool last) {
    check(table_.backward_begin(instance_.get(), first ? 1 : 0, last ? 1 : 0));
  }
  void gradient_ready(size_t parameter) { check(table_.gradient_ready(instance_.get(), plan_indices_.at(parameter))); }
  void backward_end() { check(table_.backward_end(instance_.get())); }
  void publish();

 private:
  // A replica group as the plugin sees it.
  struct Set {
    const ReplicaGroup* replicas;
    std::vector<size_t> parameters;
    std::vector<int64_t> plan_indices;
    drawbar_channel gradient_channel;
    drawbar_channel weight_channel;
    drawbar_replicas abi{};
  };

  void add_set(const ReplicaGroup& replicas);
  void add_units(Units& units);
  void check_claims(const Set& set) const;
  void check(drawbar_status status) { host_.check(instance_, status); }

  Parameters* parameters_;
  std::vector<size_t> members_;
  bool is_frozen_;
  drawbar_types types_;
  ShardingHost host_;
  std::unordered_map<size_t, int64_t> plan_indices_;  // by parameter
  std::vector<const drawbar_parameter*> descriptions_;
  std::deque<Set> sets_;
  std::vector<const drawbar_replicas*> abi_sets_;
  std::deque<std::pair<std::vector<int64_t>, drawbar_unit>> planned_units_;
  std::vector<const drawbar_unit*> abi_units_;
  drawbar_plan plan_{};
  host::Instance instance_;  // declared after all that the plugin may point to, so that it is destroyed first
  drawbar_sharding table_;
  std::vector<Slice> slices_;
};

}  // namespace drawbar::engine
