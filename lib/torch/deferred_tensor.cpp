#include "drawbar/model.hpp"

namespace drawbar {

// The placeholder is one NaN, expanded to the shape. It survives a cast, but not a write by the program.
DeferredTensor::DeferredTensor(at::Tensor parameter, std::function<at::Tensor()> make, bool is_collective)
    : tensor_(std::move(parameter)), make_(std::move(make)), is_collective_(is_collective) {
  if (tensor_.numel() > 1) {
    tensor_.set_data(tensor_.new_full({}, NAN).expand(tensor_.sizes()));
  } else {
    tensor_.detach().copy_(make_());
  }
}

std::function<at::Tensor()> DeferredTensor::make() const {
  return tensor_.numel() > 1 && tensor_.detach().as_strided({}, {}).isnan().item<bool>() ? make_ : nullptr;
}

}  // namespace drawbar
