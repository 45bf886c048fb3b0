#include "optimizer/common/libtorch_fused_adam.hpp"

namespace drawbar::optimizer {
namespace {

// The kernel may be missing, or have been built for another GPU or a newer driver.
bool has_sound_kernel([[maybe_unused]] const sdk::Step& step) {
  if constexpr (cuda_if_built != 0) {
    try {
      compare_with_libtorch(step, gpu_pass<2, AdamRule>);
      return true;
    } catch (const std::runtime_error& error) {
      const std::string reason = error.what();
      step.host->warn(("fused_adam uses LibTorch's Adam, since its own kernel fails on this GPU: " + reason).c_str());
    }
  }
  return false;
}

struct FusedAdam : Adam {
  static constexpr sdk::About about{"fused_adam", DRAWBAR_VERSION, "Adam and AdamW in one pass over memory",
                                    all_types | DRAWBAR_TAKES_CUDA};
  using Adam::Adam;

  static void update(const sdk::Step& step, sdk::Slices slices) {
    if (step.device.type == DRAWBAR_CPU) return Adam::update(step, slices);
    static const bool uses_kernel = has_sound_kernel(step);
    if (uses_kernel) return Adam::update(step, slices);
    update_with_libtorch_fused(step, slices, step.options.flag("adam_w_mode"), step.options.flag("bias_correction"));
  }
};

}  // namespace
}  // namespace drawbar::optimizer

DRAWBAR_EXPORT(drawbar::sdk::optimizer<drawbar::optimizer::FusedAdam>)
