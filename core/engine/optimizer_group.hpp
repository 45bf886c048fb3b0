// Steps one parameter group: shows this rank's slices to the optimizer plugin, and runs the phases of its update.
#pragma once

#include "engine/groups.hpp"
#include "engine/optimizer_state.hpp"
#include "engine/slice_sums.hpp"

namespace drawbar::engine {

class OptimizerGroup {
 public:
  OptimizerGroup(const Group& group, const Parameters& parameters);
  OptimizerGroup(OptimizerGroup&&) = delete;

  bool needs_whole(size_t parameter) const { return state_.needs(parameter).whole != 0; }

  // Once: takes those of the slices that are of its parameters. Their state goes on the model's device, unless a slice
  // is offloaded or the plugin runs on the CPU only.
  void take_slices(const std::vector<Slice>& slices);
  const OptimizerState& state() const { return state_; }

  // One step is fetch_gradients, measure, an all-reduce of `sums`, then update. `sums` has a row for each global
  // tensor, of at least `sum_count` doubles.
  int64_t sum_count() const { return static_cast<int64_t>(optimizer_.sum_count()); }
  void fetch_gradients();
  void measure(const drawbar_step& step, const at::Tensor& sums);
  void update(const drawbar_step& step, const at::Tensor& sums);

 private:
  // An entry of the state as the plugin gets it.
  struct SliceView {
    const OptimizerState::Entry* entry;
    at::Tensor gradient;  // the slice's, or a copy on the state's device
    std::vector<float*> slots{};
    drawbar_slice abi{};
  };

  void check_types(const Slice& slice) const;
  void add_view(const OptimizerState::Entry& entry);
  static void upload_weight(const SliceView& view);

  host::Optimizer optimizer_;
  OptimizerState state_;
  at::Device model_device_;
  std::deque<SliceView> views_;
  std::vector<const drawbar_slice*> abi_slices_;
  std::vector<const drawbar_slice*> first_slices_;  // one for each parameter
  std::vector<SliceView*> fetched_;                 // those whose gradient is sparse, or a copy
  SliceSums sums_;
};

}  // namespace drawbar::engine
