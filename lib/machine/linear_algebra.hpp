// The linear algebra that plugins get from the host, on LibTorch's kernels. abi/host.h specifies each function.
#pragma once

#include <drawbar/abi/host.h>

namespace drawbar::machine {

void matmul(const drawbar_matmul& product);
void decompose_qr(const drawbar_qr& request);
void decompose_symmetric(const drawbar_eigen& request);

}  // namespace drawbar::machine
