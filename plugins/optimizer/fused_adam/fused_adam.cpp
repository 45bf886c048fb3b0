#include "optimizer/common/adam.hpp"

namespace drawbar::optimizer {
namespace {

struct FusedAdam : Adam {
  static constexpr sdk::About about{"fused_adam", DRAWBAR_VERSION, "Adam and AdamW in one pass over memory", all_types};
  using Adam::Adam;
};

}  // namespace
}  // namespace drawbar::optimizer

DRAWBAR_EXPORT(drawbar::sdk::optimizer<drawbar::optimizer::FusedAdam>)
