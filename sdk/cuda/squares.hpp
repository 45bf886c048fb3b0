// Sums of squares on a GPU, for the gradient norm and the overflow check; and checksums.
#pragma once

#include <drawbar/abi/base.h>

#include <vector>

namespace drawbar::cuda {

// Adds the sum of each buffer's squares to its own double in `sums`. All are on one GPU. It is summed in double
// precision, so it is finite exactly if every element is.
void add_squares(const std::vector<drawbar_buffer>& buffers, double* sums, void* stream);

// Like `add_squares`, but sums the values with weights that depend on their index, so that nearly any change to a
// buffer changes its sum.
void add_checksums(const std::vector<drawbar_buffer>& buffers, double* sums, void* stream);

}  // namespace drawbar::cuda
