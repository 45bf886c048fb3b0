#pragma once

#include <map>

#include "checkpoint/pieces.hpp"
#include "engine/groups.hpp"
#include "engine/slice.hpp"
#include "engine/slice_sums.hpp"
#include "host/optimizer.hpp"

namespace drawbar::engine {

// Memory that a checkpoint is written from or read into. Over all ranks, the primary ones hold each element once.
struct StatePiece {
  checkpoint::Piece piece;
  bool is_primary;
};

// The masters and optimizer state of this rank's slices of one group, and the plugin that updates them.
class OptimizerGroup {
 public:
  OptimizerGroup(const Group& group, const Parameters& parameters);
  OptimizerGroup(OptimizerGroup&&) = delete;

  bool needs_whole(size_t parameter) const { return members_.at(parameter).needs.whole != 0; }

  // Once: makes the masters and state of those slices that are of its parameters. They lie beside the model, unless a
  // gradient is in host memory or the plugin needs them there.
  void hold(const std::vector<Slice>& slices);
  at::Device device() const { return device_; }

  // One step is fetch_gradients, measure, a sum of `sums` over the ranks, then update. `sums` has a row of at least
  // this many doubles for each whole tensor, by its id.
  int64_t sum_count() const { return static_cast<int64_t>(optimizer_.sum_count()); }
  void fetch_gradients();
  void measure(const drawbar_step& step, const at::Tensor& sums);
  void update(const drawbar_step& step, const at::Tensor& sums);

  // Follows the program's own change to a parameter.
  void adopt_weights(const Parameter& parameter, size_t index);

  void list_pieces(std::vector<StatePiece>& pieces) const;
  void write_weights_from_masters() const;

  // This rank's primary part of a slot, or of the master if there is no slot, in a whole tensor with zeros elsewhere.
  at::Tensor primary_part(size_t parameter, const std::optional<std::string>& slot) const;

 private:
  struct Member {
    const Parameter* parameter;
    drawbar_needs needs;
    std::vector<size_t> held{};       // indices into held_
    std::vector<at::Tensor> state{};  // by slot; only the per-parameter ones
  };

  struct Held {
    Slice slice;
    at::Tensor gradient;  // these two are the slice's, or copies in host memory
    at::Tensor weight;
    at::Tensor master;
    std::vector<at::Tensor> state{};  // by slot; undefined where unused
    std::vector<float*> state_data{};

    drawbar_slice view{};
  };

  std::vector<at::Tensor> lay_out(const std::vector<Slice>& slices, size_t number,
                                  const std::function<bool(const Slice&)>& is_wanted) const;
  void hold_one(const Slice& slice, const at::Tensor& master, const std::vector<at::Tensor>& states);
  static void send_weights(const Held& held);

  host::Optimizer optimizer_;
  at::Device model_device_;
  at::Device device_;
  std::map<size_t, Member> members_;
  std::deque<Held> held_;
  std::vector<const drawbar_slice*> views_;
  std::vector<const drawbar_slice*> combined_;  // the first of each parameter
  std::vector<Held*> fetched_;                  // those whose gradient is sparse, or a copy
  SliceSums sums_;
};

}  // namespace drawbar::engine
