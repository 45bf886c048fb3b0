#include <cmath>

#include "precision/common/fixed_scale.hpp"
#include "precision/common/type_choice.hpp"

namespace drawbar::precision {
namespace {

class Fp16 : public TypeChoice {
 public:
  static constexpr sdk::About about{"fp16", DRAWBAR_VERSION,
                                    "float16 weights and gradients, with fp32 masters and a loss scale"};
  static constexpr std::array options = sdk::join(
      std::array{
          sdk::number("loss_scale", "0", "[0, 1e38]", "a static scale, or 0 for a dynamic one"),
          sdk::integer("initial_scale_power", "16", "[0, 127]", "a dynamic scale starts at 2 to this power"),
          sdk::integer("loss_scale_window", "1000", "[1, inf)", "clean steps after which the scale doubles"),
          sdk::integer("hysteresis", "2", "[0, inf)", "overflows that it takes to start halving the scale"),
          sdk::flag("consecutive_hysteresis", false, "count only overflows in a row"),
          sdk::number("min_loss_scale", "1", "(0, inf)", "an overflow at this scale stops the run"),
          sdk::flag("fp32_weights", false, "only scale the loss, for a forward that runs under autocast"),
      },
      sdk::join(half_options, SkipLimit::options));

  explicit Fp16(const sdk::Setup& setup)
      : TypeChoice(setup, setup.options.flag("fp32_weights") ? DRAWBAR_FP32 : DRAWBAR_FP16),
        is_static_(setup.options.number("loss_scale") > 0),
        window_(setup.options.number("loss_scale_window")),
        hysteresis_(setup.options.number("hysteresis")),
        is_hysteresis_consecutive_(setup.options.flag("consecutive_hysteresis")),
        min_scale_(setup.options.number("min_loss_scale")),
        skips_(setup.options),
        scale_(is_static_ ? setup.options.number("loss_scale")
                          : std::exp2(setup.options.number("initial_scale_power"))),
        hysteresis_left_(hysteresis_) {}

  double loss_scale() const { return scale_; }

  bool should_skip(bool overflow) {
    if (is_static_) {
      skips_.record(overflow);
    } else if (overflow) {
      back_off();
    } else {
      recover();
    }
    return overflow;
  }

  std::array<double, 4> save() const { return {scale_, hysteresis_left_, clean_steps_, skips_.in_a_row()}; }

  void load(const std::array<double, 4>& state) {
    if (!is_static_) scale_ = state[0];
    hysteresis_left_ = state[1];
    clean_steps_ = state[2];
    skips_.resume(state[3]);
  }

 private:
  void back_off() {
    clean_steps_ = 0;
    if (hysteresis_left_ > 1) {
      --hysteresis_left_;
    } else if (scale_ > min_scale_) {
      scale_ = std::max(scale_ / 2, min_scale_);
    } else {
      throw sdk::Error(
          "the gradients hold inf or NaN even at the minimum loss scale (min_loss_scale); check the data "
          "and the model, lower the learning rate, or use bf16");
    }
  }

  // As in DeepSpeed, the first doubling comes one step after the window is full.
  void recover() {
    const bool doubles = clean_steps_ > 0 && std::fmod(clean_steps_, window_) == 0;
    if (doubles) scale_ = std::min(2 * scale_, 0x1p127);
    if (doubles || is_hysteresis_consecutive_) hysteresis_left_ = hysteresis_;
    ++clean_steps_;
  }

  bool is_static_;
  double window_;
  double hysteresis_;
  bool is_hysteresis_consecutive_;
  double min_scale_;
  SkipLimit skips_;
  double scale_;
  double hysteresis_left_;
  double clean_steps_ = 0;
};

}  // namespace
}  // namespace drawbar::precision

DRAWBAR_EXPORT(drawbar::sdk::precision<drawbar::precision::Fp16>)
