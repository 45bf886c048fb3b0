// Overflow handling for a loss scale that never changes: fp32, bf16, and fp16 with a static scale.
#pragma once

#include <drawbar/sdk/precision.hpp>

namespace drawbar::precision {

// Stops the run after too many skipped steps in a row, since there is no loss scale to lower.
class SkipLimit {
 public:
  static constexpr std::array options{
      sdk::integer("max_skipped_in_a_row", "20", "[0, inf)",
                   "with a fixed loss scale, the run stops when more steps than this overflow in a row"),
  };

  explicit SkipLimit(const sdk::Options& values) : limit_(values.number("max_skipped_in_a_row")) {}

  void record(bool overflow) {
    in_a_row_ = overflow ? in_a_row_ + 1 : 0;
    if (in_a_row_ <= limit_) return;
    throw sdk::Error(
        "the gradients held inf or NaN in " + std::to_string(static_cast<int64_t>(in_a_row_)) +
        " steps in a row; check the data and the model, or lower the learning rate or a static loss scale");
  }

  double in_a_row() const { return in_a_row_; }
  void resume(double in_a_row) { in_a_row_ = in_a_row; }

 private:
  double limit_;
  double in_a_row_ = 0;
};

// The base of a precision whose range needs no loss scale.
class Unscaled {
 public:
  static constexpr std::array options =
      sdk::join(std::array{sdk::flag("check_grad_overflow", true, "skip a step whose gradients hold inf or NaN")},
                SkipLimit::options);

  explicit Unscaled(const sdk::Setup& setup)
      : checks_(setup.options.flag("check_grad_overflow")), skips_(setup.options) {}

  static double loss_scale() { return 1; }

  bool should_skip(bool overflow) {
    skips_.record(checks_ && overflow);
    return checks_ && overflow;
  }

  std::array<double, 1> save() const { return {skips_.in_a_row()}; }
  void load(const std::array<double, 1>& state) { skips_.resume(state[0]); }

 private:
  bool checks_;
  SkipLimit skips_;
};

}  // namespace drawbar::precision
