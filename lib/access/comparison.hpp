// Compares and copies between two forms of a weight, which may have different dtypes.
#pragma once

#include <ATen/core/Tensor.h>

namespace drawbar::access {

// Returns true if two contiguous tensors have the same bits, once the wider one is rounded to the other's dtype. On a
// GPU the answer would need a synchronization, so there it is true only for the same memory. `b` may be on a disk.
bool are_known_equal(const at::Tensor& a, const at::Tensor& b);

// Copies the flat tensor `edited` into `exact`. An element that the program left alone keeps its extra precision.
void copy_changed(const at::Tensor& exact, const at::Tensor& edited);

}  // namespace drawbar::access
