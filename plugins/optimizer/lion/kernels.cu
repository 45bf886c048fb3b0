#include "optimizer/common/gpu_pass.cuh"
#include "rule.hpp"

namespace drawbar::optimizer {

template void gpu_pass<1>(const GpuStep&, const LionRule&);

}  // namespace drawbar::optimizer
