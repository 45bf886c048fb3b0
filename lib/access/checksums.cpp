#include "access/checksums.hpp"

#include <ATen/ops/zeros.h>

#include <utility>

#include "cuda/squares.hpp"
#include "tensor/buffer.hpp"
#include "tensor/device.hpp"

namespace drawbar::access {

// The sums are returned as bits, so that NaN equals NaN. A sharded weight has the sum 0.
at::Tensor WeightChecksums::of(const engine::Parameters& parameters) {
  const drawbar_device gpu = tensor::abi_device(parameters.device());
  std::vector<drawbar_buffer> weights;
  for (const engine::Parameter& parameter : parameters.trainable()) {
    const bool is_readable = parameter.is_gathered() && parameter.tensor().is_contiguous() &&
                             parameter.tensor().is_cuda() && parameter.tensor().element_size() <= 4;
    weights.push_back(is_readable ? tensor::buffer_of(parameter.tensor())
                                  : drawbar_buffer{nullptr, 0, DRAWBAR_FP32, gpu});
  }
  const at::Tensor sums = at::zeros({std::ssize(weights)}, at::dtype(at::kDouble).device(parameters.device()));
#ifdef DRAWBAR_HAS_CUDA
  cuda::add_checksums(weights, sums.data_ptr<double>(), tensor::current_stream(gpu));
#endif
  return sums.view(at::kLong);
}

void WeightChecksums::start_comparing(const engine::Parameters& parameters) {
  differs_ = tensor::empty_on_host(remembered_.numel(), at::kBool, parameters.device());
  differs_.copy_(of(parameters).ne(remembered_), true);
}

std::vector<size_t> WeightChecksums::changed() const {
  std::vector<size_t> indices;
  for (size_t index = 0; std::cmp_less(index, differs_.numel()); ++index) {
    if (differs_.const_data_ptr<bool>()[index]) indices.push_back(index);
  }
  return indices;
}

}  // namespace drawbar::access
