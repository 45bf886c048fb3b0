// Drives the sharding plugin, which reduces the gradients and all-gathers the updated weights.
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

  const std::vector<Slice>& slices_of(size_t parameter) const { return slices_by_parameter_[parameter]; }

  // Between these two, the plugin gets each gradient as soon as it is added, and at the end those that were held. Some
  // plugins reduce only when `is_last` is set. Another backward may still follow in the same step.
  void begin_backward(bool is_last);
  void end_backward();
  bool is_in_backward() const { return is_last_.has_value(); }

  // Adds one of this rank's gradients. Outside a backward of the plugin's, it is held.
  void add_gradient(size_t index, const at::Tensor& gradient);
  bool holds_gradients() const;
  void drop_held_gradients();

  // Both end the gradients' time as new ones. `take_back_new` drops them, and returns false if some had been mixed.
  void keep_new();
  bool take_back_new();

  // `is_reduced` is true once the slices hold the sums over all ranks. Held gradients are not in those sums.
  bool is_reduced() const { return gradients_ == Gradients::reduced; }
  bool has_sums() const { return gradients_ != Gradients::none; }

  // These change a parameter's reduced sum. `values` is flat and whole, and the same on all replicas.
  void scale_sum(size_t index, double factor);
  void clear_sum(size_t index);
  void set_sum(size_t index, const at::Tensor& values);

  // Drops this step's gradients, so that the next backward starts from zero.
  void end_step();

  // All-gathers the slices' new weights into the model. After a load, every row of a sparse table is sent.
  void publish(bool is_after_load = false);

 private:
  void set_sums_aside();
  void call_plugin(c10::function_ref<void()> call);

  Parameters* parameters_;
  Units* units_;
  ShardingPlan plan_;
  std::vector<std::pair<size_t, std::unique_ptr<SparseReducer>>> tables_;  // each with its parameter
  std::vector<Slice> slices_;                                              // the dense slices come first
  std::vector<std::vector<Slice>> slices_by_parameter_;

  enum class Gradients : uint8_t { none, partial, reduced };
  Gradients gradients_ = Gradients::none;
  std::optional<bool> is_last_;  // is set during a backward
  bool has_plugin_failed_ = false;

  // Each slice's sum so far, if another backward follows the last. They are in fp32, and outlast that backward if the
  // slices would round them.
  std::vector<at::Tensor> earlier_sums_;
};

}  // namespace drawbar::engine
