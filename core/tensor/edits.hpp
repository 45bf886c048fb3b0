// Finds and takes over a program's writes to a weight, which the engine also keeps in another type.
#pragma once

#include <ATen/core/Tensor.h>

namespace drawbar::tensor {

// Whether two contiguous tensors have the same bits, once the one of the wider type is rounded to the other's. On a GPU
// the answer would take a wait, so there it is true only for the same memory. `b` may be on a disk.
bool are_known_equal(const at::Tensor& a, const at::Tensor& b);

// exact = edited, both flat, but an element that was left alone keeps its extra digits.
void take_edit(const at::Tensor& exact, const at::Tensor& edited);

}  // namespace drawbar::tensor
