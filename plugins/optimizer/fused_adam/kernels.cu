#include "optimizer/common/adam_rule.hpp"
#include "optimizer/common/gpu_pass.cuh"

namespace drawbar::optimizer {

template void gpu_pass<2>(const GpuStep&, const AdamRule&);

}  // namespace drawbar::optimizer
