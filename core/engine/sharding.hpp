// Runs backward and drives the sharding plugin, which reduces the gradients and hands the updated weights round.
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

 private:
  void prepare_parameters();
  void hand_over(const std::function<void()>& run_autograd, bool is_last);
  void take_gradient(size_t index);

  Parameters* parameters_;
  Units* units_;
  ShardingPlan plan_;
  std::vector<std::unique_ptr<SparseReducer>> tables_;
  std::vector<Slice> slices_;  // the plan's come first

  enum class Gradients : uint8_t { none, partial, reduced };
  Gradients gradients_ = Gradients::none;
  std::vector<at::Tensor> earlier_sums_;  // by slice, if a backward has followed the last
};

}  // namespace drawbar::engine
