#pragma once

#include <map>

#include "engine/groups.hpp"
#include "engine/slice.hpp"
#include "host/optimizer.hpp"

namespace drawbar::engine {

// The masters and optimizer state of this rank's slices of one group, and the plugin that updates them.
class OptimizerGroup {
 public:
  OptimizerGroup(const Group& group, const Parameters& parameters, at::Device device);
  OptimizerGroup(OptimizerGroup&&) = delete;

  bool has(size_t parameter) const { return members_.contains(parameter); }

  bool needs_whole(size_t parameter) const { return members_.at(parameter).needs.whole != 0; }

  // Makes the master and state of a slice of one of its parameters.
  void hold(const Slice& slice);

  // One step is measure, a sum of `sums` over the ranks, then update. `sums` has this many elements.
  size_t sum_count() const { return members_.size() * optimizer_.sum_count(); }
  void measure(const drawbar_step& step, std::span<double> sums);
  void update(const drawbar_step& step, std::span<double> sums);

  // Follows the program's own change to a parameter.
  void adopt_weights(const Parameter& parameter, size_t index);

  // This rank's primary part of a slot, or of the master if there is no slot, with zeros elsewhere.
  at::Tensor primary_part(size_t parameter, const std::optional<std::string>& slot) const;

 private:
  struct Member {
    size_t position;
    const drawbar_parameter* description;
    drawbar_needs needs;
    std::vector<size_t> held{};       // indices into held_
    std::vector<at::Tensor> state{};  // by slot; only the per-parameter ones
  };

  struct Held {
    Slice slice;
    at::Tensor master;
    std::vector<at::Tensor> state{};  // by slot; undefined where unused
    std::vector<float*> state_data{};
    std::vector<double> sums{};
    drawbar_slice view{};
  };

  std::span<double> sums_of(const Member& member, std::span<double> sums) const;

  host::Optimizer optimizer_;
  at::TensorOptions floats_;
  std::map<size_t, Member> members_;
  std::deque<Held> held_;
  std::vector<const drawbar_slice*> views_;
};

}  // namespace drawbar::engine
