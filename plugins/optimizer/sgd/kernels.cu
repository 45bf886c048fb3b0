#include "optimizer/common/gpu_pass.cuh"
#include "rule.hpp"

namespace drawbar::optimizer {

template void gpu_pass<0>(const GpuStep&, const SgdRule&);
template void gpu_pass<1>(const GpuStep&, const SgdRule&);

}  // namespace drawbar::optimizer
