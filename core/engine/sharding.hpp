// Runs backward and drives the sharding plugin, which reduces the gradients and all-gathers the updated weights.
#pragma once

#include "engine/sharding_plan.hpp"
#include "engine/sparse_reducer.hpp"

namespace drawbar::engine {

// Dense gradients go through the plugin, and sparse ones through a SparseReducer each.
class Sharding {
 public:
  Sharding(const StepSettings& settings, Parameters& parameters, const Catalog& catalog, Units& units,
           const tensor::Communicator& world);
  Sharding(Sharding&&) = delete;

  const std::vector<Slice>& slices() const { return slices_; }

  // Runs autograd, and hands each gradient to the plugin as soon as it is complete. Some plugins reduce only when
  // `is_last` is set. Another backward may still follow in the same step.
  void backward(const at::Tensor& loss, bool is_last, bool retains_graph);

  // Hands the parameters' `.grad`, times `factor`, to the plugin in the same way.
  void take_gradients(double factor, bool is_last);

  // `is_reduced` is true once the slices hold the sums over all ranks. Late gradients are not in those sums: a nested
  // backward completed them after the plugin had taken the parameter's gradient.
  bool is_reduced() const { return gradients_ == Gradients::reduced; }
  bool has_late_gradients() const;

  // Finishes the reduction, by showing the plugin a last backward that has only the late gradients. All ranks call.
  void reduce() {
    hand_over([] {}, true);
  }

  // Drops this step's gradients, so that the next backward starts from zero.
  void end_step();

  // All-gathers the slices' new weights into the model. After a load, every row of a sparse table is sent.
  void publish(bool is_after_load = false);

 private:
  void prepare_parameters();
  void hand_over(const std::function<void()>& run_autograd, bool is_last);
  void take_gradient(size_t index);

  Parameters* parameters_;
  Units* units_;
  ShardingPlan plan_;
  std::vector<std::unique_ptr<SparseReducer>> tables_;
  std::vector<Slice> slices_;  // the dense slices come first

  enum class Gradients : uint8_t { none, partial, reduced };
  Gradients gradients_ = Gradients::none;
  std::vector<at::Tensor> earlier_sums_;  // each slice's sum so far, if another backward follows the last
};

}  // namespace drawbar::engine
