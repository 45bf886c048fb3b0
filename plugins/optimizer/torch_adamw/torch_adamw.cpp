#include "optimizer/common/libtorch_adam.hpp"

namespace drawbar::optimizer {
namespace {

struct TorchAdamW : LibTorchAdam<true> {
  static constexpr sdk::About about{"torch_adamw", DRAWBAR_VERSION, "LibTorch's own AdamW",
                                    all_types | DRAWBAR_TAKES_CUDA};
  static constexpr std::array options = libtorch_adam_options("0.01");
};

}  // namespace
}  // namespace drawbar::optimizer

DRAWBAR_EXPORT(drawbar::sdk::optimizer<drawbar::optimizer::TorchAdamW>)
