// The state machine of a step: how far the current micro-batch has come, and whether it is the last of its step.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "drawbar/error.hpp"

namespace drawbar::engine {

class Accumulation {
 public:
  // A micro-batch goes through these in order, and may skip any.
  enum class Phase : uint8_t {
    idle,
    forward_done,     // a backward of the program's own would now lack the loss scale
    loss_scaled,      // the program has the scaled loss, and runs backward itself
    gradients_taken,  // the engine has taken `.grad`, and the program may put more there
    backward_done,
  };

  // Unless `is_managed`, the engine does not count, and every call of `step` ends a step.
  Accumulation(int64_t micro_batches, bool is_managed) : length_(micro_batches), is_managed_(is_managed) {}

  Phase phase() const { return phase_; }
  void reach(Phase phase) { phase_ = std::max(phase_, phase); }
  bool awaits_step() const { return phase_ >= Phase::gradients_taken; }
  bool is_within_step() const { return awaits_step() || position_ != 0; }

  // Whether the current backward is the last of its step, in which some sharding plugins do all their reduction.
  bool is_boundary() const { return is_managed_ && !is_paused_ && boundary_.value_or(position_ + 1 >= length_); }

  void set_boundary(std::optional<bool> is_boundary) {
    if (!is_managed_)
      throw InputError(R"(without "managed_gradient_accumulation", `step` ends a step; leave the boundary alone)");
    boundary_ = is_boundary;
  }

  void pause() {
    if (is_paused_) throw InputError("no_sync and coalesce_grad_reduction do not nest; leave the first context first");
    is_paused_ = true;
  }
  void unpause() { is_paused_ = false; }

  // Makes the next call of `end_micro_batch` end the step, whatever the count.
  void end_step_early() { ends_early_ = true; }

  bool next_ends_step() const {
    if (is_paused_)
      throw InputError("step was called within no_sync or coalesce_grad_reduction; call it after that context");
    return ends_early_ || !is_managed_ || is_boundary();
  }

  void end_micro_batch() {
    position_ = next_ends_step() ? 0 : position_ + 1;
    phase_ = Phase::idle;
    ends_early_ = false;
  }

  // Forgets the step that is under way.
  void restart() {
    position_ = 0;
    phase_ = Phase::idle;
    ends_early_ = false;
  }

 private:
  int64_t length_;
  bool is_managed_;
  int64_t position_ = 0;  // the current micro-batch's index within its step
  Phase phase_ = Phase::idle;
  std::optional<bool> boundary_;  // if the program has set this, it overrides the count
  bool is_paused_ = false;
  bool ends_early_ = false;
};

}  // namespace drawbar::engine
