#pragma once

#include "engine/sharding_host.hpp"
#include "engine/sparse_table.hpp"
#include "engine/units.hpp"

namespace drawbar::engine {

// Gets gradients to the slices, and weights back to the model: dense ones by sending a sharding plugin its events, and
// the rest through sparse tables.
class Sharding {
 public:
  // Has the plugin make its plan, and checks that plan across the ranks.
  Sharding(const host::Choice& choice, Parameters& parameters, const Catalog& catalog, std::shared_ptr<Units> units,
           const host::Communicator& world, const drawbar_types& types);
  Sharding(Sharding&&) = delete;

  const drawbar_types& types() const { return types_; }
  const std::vector<Slice>& slices() const { return slices_; }

  // Runs autograd on one micro-batch, handing over each gradient as it is finished.
  void backward(const at::Tensor& loss, bool is_first, bool is_last);

  // Brings the slices' new weights to the model, on all ranks. After a load, more have changed than a step changes.
  void publish(bool is_after_load = false);

  Units& units() { return *units_; }

 private:
  // A set of replicas as the plugin sees it.
  struct Set {
    const Replicas* replicas;
    std::vector<size_t> parameters;
    std::vector<int64_t> places;  // in the plan
    drawbar_channel gradient_channel;
    drawbar_channel weight_channel;
    drawbar_replicas shown{};
  };

  void add_set(const Replicas& replicas);
  void add_units();
  void take_gradient(size_t index);
  void check_claims(const Set& set) const;
  void check(drawbar_status status) { host_.check(instance_, status); }
  void drop_gradients();

  Parameters* parameters_;
  drawbar_types types_;
  ShardingHost host_;
  std::vector<std::optional<int64_t>> places_;  // in the plan, by parameter
  std::vector<const drawbar_parameter*> descriptions_;
  std::deque<Set> sets_;
  std::vector<const drawbar_replicas*> shown_sets_;
  std::shared_ptr<Units> units_;
  std::deque<std::pair<std::vector<int64_t>, drawbar_unit>> planned_units_;
  std::vector<const drawbar_unit*> shown_units_;
  drawbar_plan plan_{};
  host::Instance instance_;  // after all that the plugin may point to
  drawbar_sharding table_;
  std::deque<SparseTable> tables_;
  std::vector<Slice> slices_;
};

}  // namespace drawbar::engine
