// The state machine of a step: how far the current micro-batch has come, and whether it is the last of its step.
#pragma once

#include <cstdint>
#include <optional>

#include "drawbar/error.hpp"

namespace drawbar::engine {

class Accumulation {
 public:
  // What has happened in the current micro-batch.
  struct MicroBatch {
    bool had_forward = false;     // a backward of the program's own would now lack the loss scale
    bool is_loss_scaled = false;  // the program has the scaled loss, and runs backward itself
    bool has_gradients = false;
  };

  // Unless `is_managed`, the engine does not count, and every call of `step` ends a step.
  Accumulation(int64_t micro_batches, bool is_managed) : length_(micro_batches), is_managed_(is_managed) {}

  MicroBatch& current() { return current_; }
  bool awaits_step() const { return current_.has_gradients || is_between_backwards_; }
  bool has_finished_micro_batches() const { return position_ != 0 || is_between_backwards_; }
  bool is_within_step() const { return awaits_step() || position_ != 0; }

  // A program that has declared a micro-batch not to be the last need not call `step`, so its backward ends it.
  void end_backward(bool is_shared) {
    const bool ends_micro_batch = is_shared && !boundary_.value_or(true);
    current_.has_gradients = !ends_micro_batch;
    if (ends_micro_batch) is_between_backwards_ = true;
  }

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
    const int64_t next = next_ends_step() ? 0 : position_ + 1;
    restart();
    position_ = next;
  }

  // Forgets the step that is under way.
  void restart() {
    position_ = 0;
    current_ = {};
    is_between_backwards_ = ends_early_ = false;
  }

 private:
  int64_t length_;
  bool is_managed_;
  int64_t position_ = 0;  // the current micro-batch's index within its step
  MicroBatch current_;
  bool is_between_backwards_ = false;
  std::optional<bool> boundary_;  // if the program has set this, it overrides the count
  bool is_paused_ = false;
  bool ends_early_ = false;
};

}  // namespace drawbar::engine
