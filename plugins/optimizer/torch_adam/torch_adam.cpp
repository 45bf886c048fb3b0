#include "optimizer/common/libtorch_adam.hpp"

namespace drawbar::optimizer {
namespace {

struct TorchAdam : LibTorchAdam<false> {
  static constexpr sdk::About about{"torch_adam", DRAWBAR_VERSION, "LibTorch's own Adam, with L2 decay",
                                    all_types | DRAWBAR_TAKES_CUDA};
  static constexpr std::array options = libtorch_adam_options("0");
};

}  // namespace
}  // namespace drawbar::optimizer

DRAWBAR_EXPORT(drawbar::sdk::optimizer<drawbar::optimizer::TorchAdam>)
