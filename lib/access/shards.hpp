// Moves values between a parameter's whole local tensor and this rank's shards of it.
#pragma once

#include "engine/sharded_model.hpp"

namespace drawbar::access {

// Both return an fp32 tensor with the values for which this rank is primary, and zeros elsewhere, so that a sum over
// the replicas puts it together. With `takes_all` it has all values that this rank holds. Without a slot, the state is
// the master weight.
at::Tensor own_state(const engine::ShardedModel& model, size_t index, const std::optional<std::string>& slot,
                     bool takes_all = false);
at::Tensor own_gradient(const engine::ShardedModel& model, size_t index, bool takes_all = false);

// Returns the ranks whose `own_state` add up to the slot. One that belongs to the whole of a cut tensor is on any rank.
const ProcessGroup& holders_of(const engine::ShardedModel& model, size_t index, const std::optional<std::string>& slot);

// True if every replica holds all of that parameter's gradient and state, as at stage 0.
bool is_whole_everywhere(const engine::ShardedModel& model, const engine::StepSettings& settings, size_t index);

// Writes this rank's shards of a slot, or of the master weight, from the whole values.
void set_state(const engine::ShardedModel& model, size_t index, const std::optional<std::string>& slot,
               const at::Tensor& values);

// Returns the values as a flat tensor, and throws unless there are `count`.
at::Tensor flat_values(const at::Tensor& values, int64_t count, const std::string& name);

// Copies the flat tensor `edited` into `exact`. An element that the program left alone keeps its extra precision.
void copy_changed(const at::Tensor& exact, const at::Tensor& edited);

}  // namespace drawbar::access
