#include "drawbar/model.hpp"

namespace drawbar {

// One NaN stands for all elements, and its stride of 0 is the mark.
DeferredTensor::DeferredTensor(at::Tensor parameter, std::function<at::Tensor()> make)
    : tensor_(std::move(parameter)), make_(std::move(make)) {
  if (tensor_.numel() > 1) {
    tensor_.set_data(tensor_.new_full({}, NAN).expand(tensor_.sizes()));
  } else {
    tensor_.detach().copy_(make_());
  }
}

std::function<at::Tensor()> DeferredTensor::make() const {
  return tensor_.is_non_overlapping_and_dense() ? nullptr : make_;
}

}  // namespace drawbar
