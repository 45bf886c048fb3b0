// Steps one parameter group: passes this rank's slices and blocks to the optimizer plugin, and runs the phases of its
// update.
#pragma once

#include "engine/block_batch.hpp"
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

  // Call each once, in this order, with this group's slices and blocks. The state goes on the model's device, unless a
  // gradient is offloaded or the plugin runs on the CPU only. `totals` has the start of each global tensor's totals.
  const std::vector<MasterSlice>& make_masters(const std::vector<Slice>& slices);
  void make_slots(const std::vector<MasterSlice>& slices, const std::vector<Range>& blocks,
                  const std::vector<int64_t>& totals);

  // Brings sparse and offloaded gradients to the state's device, before a step's first phase.
  void fetch_gradients();

  // A phase runs on the slices, and then on each batch of gathered blocks.
  void run(Phase phase, const drawbar_step& step);
  void run(Phase phase, const drawbar_step& step, const std::vector<Block>& blocks);

  // A round is clear_sums, the measure phase, write_sums, an all-reduce of the totals, and combine.
  void clear_sums() const;
  void write_sums(const at::Tensor& totals, const at::Tensor& model_totals) const;
  void combine(const drawbar_step& step, const at::Tensor& totals) const;

 private:
  enum Array : uint8_t { gradient_array, weight_array, master_array, first_slot };

  // A slice or a block, as the plugin sees it.
  struct View {
    const Parameter* parameter;
    drawbar_slice abi{};
    std::vector<float*> slots{};
    MasterSlice slice{};  // empty for a gathered block

    // Indexed by `Array`, and on the state's device or its disk. The master is undefined if the weight serves as one.
    std::vector<at::Tensor> arrays = std::vector<at::Tensor>(first_slot);

    void set_weight(const at::Tensor& weight, const at::Tensor& master);
    void point_at(const std::vector<at::Tensor>& values);
  };
  using Views = std::vector<View*>;

  void make_sums(const std::vector<Range>& ranges, const std::vector<int64_t>& totals);
  static void for_each_batch(const Views& views, drawbar_step step, bool includes_frozen,
                             const std::function<void(const drawbar_step&, const Views&)>& work);
  void run_on(const Views& views, Phase phase, const drawbar_step& step) const;
  void call_plugin(std::span<View* const> views, Phase phase, const drawbar_step& step) const;
  void run_from_disk(const Views& views, Phase phase, const drawbar_step& step) const;
  static void send_weight(View& view, bool has_all_rows);

  const Parameters* parameters_;
  host::Optimizer optimizer_;
  OptimizerState state_;
  std::deque<View> views_;
  Views slices_;
  Views fetched_;                                       // the slices whose gradient is sparse or must be copied
  Views firsts_;                                        // the first view of each parameter
  std::map<std::pair<size_t, int64_t>, View*> blocks_;  // by parameter and offset
  std::vector<SliceSums> sums_;
  bool uses_disk_ = false;
};

}  // namespace drawbar::engine
