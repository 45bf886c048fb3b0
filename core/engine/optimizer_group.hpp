// Steps one parameter group: shows this rank's ranges to the optimizer plugin, and runs the phases of its update.
#pragma once

#include "engine/gathered_blocks.hpp"
#include "engine/groups.hpp"
#include "engine/slice_sums.hpp"

namespace drawbar::engine {

class OptimizerGroup {
 public:
  enum class Phase : uint8_t { measure, update, evaluation };

  OptimizerGroup(const Group& group, const Parameters& parameters, tensor::Disk* disk);
  OptimizerGroup(OptimizerGroup&&) = delete;

  const host::Optimizer& optimizer() const { return optimizer_; }
  const OptimizerState& state() const { return state_; }

  // Once each, in this order; both pass over other groups' parameters. The state goes on the model's device, unless a
  // slice is offloaded or the plugin runs on the CPU only. `totals` has the start of each global tensor's totals.
  const std::vector<MasterSlice>& make_masters(const std::vector<Slice>& slices);
  void make_slots(const std::vector<MasterSlice>& slices, const std::vector<Range>& blocks,
                  const std::vector<int64_t>& totals);

  // Before a step's first phase.
  void fetch_gradients();

  // A phase runs on the slices, and then on each set of gathered blocks.
  void run(Phase phase, const drawbar_step& step);
  void run(Phase phase, const drawbar_step& step, const std::vector<Range>& blocks,
           const std::vector<GatheredBlocks::Values>& values);

  // A round is clear_sums, the measure phase, write_sums, an all-reduce of the totals, and combine.
  void clear_sums() const;
  void write_sums(const at::Tensor& totals, const at::Tensor& model_totals) const;
  void combine(const drawbar_step& step, const at::Tensor& totals) const;

 private:
  enum Array : uint8_t { gradient_array, weight_array, master_array, first_slot };

  // A range as the plugin gets it.
  struct View {
    const Parameter* parameter;
    drawbar_slice abi{};
    std::vector<float*> slots{};
    MasterSlice slice{};  // empty for a gathered block

    // By `Array`, on the state's device or its disk. There is no master if that is the weight.
    std::vector<at::Tensor> arrays = std::vector<at::Tensor>(first_slot);

    void set_weight(const at::Tensor& weight, const at::Tensor& master);
    void point_at(const std::vector<at::Tensor>& values);
  };
  using Views = std::vector<View*>;

  void check_needs(size_t index) const;
  void check_type(drawbar_type type, size_t index) const;
  void make_sums(const std::vector<Range>& ranges, const std::vector<int64_t>& totals);
  void for_each_step_count(const Views& views, drawbar_step step, bool includes_frozen,
                           const std::function<void(const drawbar_step&, const Views&)>& work) const;
  void run_on(const Views& views, Phase phase, const drawbar_step& step) const;
  void call_plugin(std::span<View* const> views, Phase phase, const drawbar_step& step) const;
  void run_from_disk(const Views& views, Phase phase, const drawbar_step& step) const;
  static void upload_weight(const View& view, bool has_all_rows);

  const Parameters* parameters_;
  host::Optimizer optimizer_;
  OptimizerState state_;
  std::deque<View> views_;
  Views slices_;
  Views fetched_;                                       // those of them whose gradient is sparse, or a copy
  Views firsts_;                                        // one for each parameter
  std::map<std::pair<size_t, int64_t>, View*> blocks_;  // by parameter and offset
  std::vector<SliceSums> sums_;
  bool uses_disk_ = false;
};

}  // namespace drawbar::engine
