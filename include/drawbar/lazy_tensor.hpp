// A parameter's `.grad`, a weight that ZeRO-3 has sharded, and a slot of optimizer state are lazy tensors: their values
// are spread over the ranks, and LibTorch's operations gather them. Only their memory cannot be addressed directly.
#pragma once

#include <ATen/core/Tensor.h>

#include <exception>
#include <functional>

namespace drawbar {

bool is_lazy(const at::Tensor& tensor);

// Returns an ordinary tensor with a lazy one's values, or else the tensor itself. What is written to it counts until
// the next call of the engine.
at::Tensor values_of(const at::Tensor& tensor);

// An Error may arise within an operation on a lazy tensor, or within a backward. Another language's binding to LibTorch
// would not know its type, so `translator` may throw that language's exception in its place.
void translate_errors_with(std::function<void(const std::exception_ptr& error)> translator);

}  // namespace drawbar
