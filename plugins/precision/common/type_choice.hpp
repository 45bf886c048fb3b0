// Chooses the compute, accumulation and reduction types that go with a weight type, from the options.
#pragma once

#include <drawbar/sdk/precision.hpp>

namespace drawbar::precision {

class TypeChoice {
 public:
  static constexpr std::array gradient_options{
      sdk::option("accumulation", DRAWBAR_OPTION_TEXT, sdk::unset, "fp32|bf16|fp16",
                  "type of the sums over micro-batches; unset, fp32 if a step has several"),
      sdk::option("reduction", DRAWBAR_OPTION_TEXT, sdk::unset, "fp32|bf16|fp16",
                  "type of gradients between ranks; unset, the weights' type"),
  };
  static constexpr std::array half_options = sdk::join(
      gradient_options,
      std::array{sdk::option("compute", DRAWBAR_OPTION_TEXT, "\"native\"", "fastest|native|fp32",
                             "the model's tensors: 16-bit (native), fp32 with rounded weights, or the faster")});

  TypeChoice(const sdk::Setup& setup, drawbar_type weight)
      : host_(setup.host),
        weight_(weight),
        accumulation_(named_type(setup.options, "accumulation")),
        reduction_(named_type(setup.options, "reduction")),
        compute_(weight == DRAWBAR_FP32 ? "native" : setup.options.text("compute")) {}

  void choose_types(drawbar_device device, drawbar_types& types) const {
    const bool native = compute_ == "native" || (compute_ == "fastest" && host_->has_fast_matmul(device, weight_) != 0);
    types.weight = weight_;
    types.compute = native ? weight_ : drawbar_type{DRAWBAR_FP32};
    types.accumulation = accumulation_;
    types.reduction = reduction_;
  }

 private:
  drawbar_type named_type(const sdk::Options& options, const char* option) const {
    if (!options.is_set(option)) return weight_;
    if (options.text(option) == "bf16") return DRAWBAR_BF16;
    return options.text(option) == "fp16" ? DRAWBAR_FP16 : DRAWBAR_FP32;
  }

  const drawbar_host* host_;
  drawbar_type weight_;
  drawbar_type accumulation_;
  drawbar_type reduction_;
  std::string compute_;
};

}  // namespace drawbar::precision
