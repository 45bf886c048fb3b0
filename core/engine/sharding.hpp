// Runs backward and drives the sharding plugin, which reduces the gradients and hands the updated weights round.
#pragma once

#include "engine/sharding_host.hpp"
#include "engine/sparse_table.hpp"
#include "engine/units.hpp"

namespace drawbar::engine {

// Dense gradients go through the plugin, and sparse ones through a SparseTable each.
class Sharding {
 public:
  // Has the plugin make its plan, and checks that plan across the ranks.
  Sharding(const host::Choice& choice, Parameters& parameters, const Catalog& catalog, std::shared_ptr<Units> units,
           const tensor::Communicator& world);
  Sharding(Sharding&&) = delete;

  const std::vector<Slice>& slices() const { return slices_; }

  // Runs autograd, and hands over each gradient as it is finished. Some plugins reduce only in the backward that is
  // said to be a step's last. More may follow all the same.
  void backward(const at::Tensor& loss, bool is_last, bool retains_graph);

  // The same for the gradients that are in the parameters' `.grad`, times `factor`.
  void take_gradients(double factor, bool is_last);

  // Whether the slices hold the sums over all ranks, and whether this rank has gradients that are not in those.
  bool is_reduced() const { return gradients_ == Gradients::reduced; }
  bool has_late_gradients() const;

  // All ranks call. It is a last backward with no gradients but the late ones.
  void reduce() {
    hand_over([] {}, true);
  }

  // The next backward starts from zero.
  void end_step();

  // Brings the slices' new weights to the model, on all ranks. After a load, every row of a sparse table is sent.
  void publish(bool is_after_load = false);

  Units& units() { return *units_; }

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
  void add_units();
  void prepare_parameters();
  void hand_over(const std::function<void()>& run_autograd, bool is_last);
  void take_gradient(size_t index);
  void check_claims(const Set& set) const;
  void check(drawbar_status status) { host_.check(instance_, status); }

  Parameters* parameters_;
  drawbar_types types_;
  ShardingHost host_;
  std::vector<std::optional<int64_t>> plan_indices_;  // by parameter; none for a sparse table
  std::vector<const drawbar_parameter*> descriptions_;
  std::deque<Set> sets_;
  std::vector<const drawbar_replicas*> abi_sets_;
  std::shared_ptr<Units> units_;
  std::deque<std::pair<std::vector<int64_t>, drawbar_unit>> planned_units_;
  std::vector<const drawbar_unit*> abi_units_;
  drawbar_plan plan_{};
  host::Instance instance_;  // declared after all that the plugin may point to, so that it is destroyed first
  drawbar_sharding table_;
  std::deque<SparseTable> tables_;
  std::vector<Slice> slices_;
  size_t dense_slices_ = 0;  // they come first

  enum class Gradients : uint8_t { none, partial, reduced };
  Gradients gradients_ = Gradients::none;
  std::vector<at::Tensor> earlier_sums_;  // by slice, if a backward has followed the last
};

}  // namespace drawbar::engine
