// The row functions of the host table where a matrix is on a GPU. They are made of LibTorch's own operations.
#pragma once

#include <drawbar/abi/host.h>

namespace drawbar::sparse {

// The caller has checked the matrices.
void mix_rows_on_device(const drawbar_row_mix& mix);
void multiply_rows_on_device(const drawbar_row_products& request);

}  // namespace drawbar::sparse
