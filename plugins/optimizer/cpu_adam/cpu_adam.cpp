#include "optimizer/common/adam.hpp"

namespace drawbar::optimizer {
namespace {

struct CpuAdam : Adam {
  static constexpr sdk::About about{"cpu_adam", DRAWBAR_VERSION, "Adam and AdamW with their state in host memory",
                                    all_types};
  using Adam::Adam;
};

}  // namespace
}  // namespace drawbar::optimizer

DRAWBAR_EXPORT(drawbar::sdk::optimizer<drawbar::optimizer::CpuAdam>)
