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

  // One step is begin_update, measure, an all-reduce of `sums`, then update. `sums` has a row for each global
  // tensor, of at least `sum_count` doubles.
  int64_t sum_count() const { return static_cast<int64_t>(optimizer_.sum_count()); }
  void begin_update();
  void measure(const drawbar_step& step, const at::Tensor& sums);
  void update(const drawbar_step& step, const at::Tensor& sums);

 private:
  // An entry of the state as the plugin gets it.
  struct SliceView {
    const OptimizerState::Entry* entry;
    at::Tensor gradient;  // the slice's, or a copy on the state's device
    bool is_first;        // of its parameter's slices on this rank
    std::vector<float*> slots{};
    drawbar_slice abi{};
  };

  // The slices of a step whose parameters have missed equally many updates, and so have one step count.
  struct SliceList {
    std::vector<const SliceView*> views;
    std::vector<const drawbar_slice*> slices;
  };

  void fetch_gradients();
  void update_offloaded(const drawbar_step& step, const SliceList& list);
  void check_types(const Slice& slice) const;
  void add_view(const OptimizerState::Entry& entry, bool is_first);
  static void upload_weight(const SliceView& view);

  host::Optimizer optimizer_;
  OptimizerState state_;
  at::Device model_device_;
  std::deque<SliceView> views_;
  std::map<int64_t, SliceList> lists_;  // by the missed updates
  std::vector<SliceView*> fetched_;     // those whose gradient is sparse, or a copy
  SliceSums sums_;
};

}  // namespace drawbar::engine
