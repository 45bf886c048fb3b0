#include "engine/slice_sums.hpp"

#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <map>

namespace drawbar::engine {

SliceSums::SliceSums(const std::vector<Source>& slices, int64_t sum_count, at::Device device)
    : sums_(at::zeros({std::ssize(slices) + 1, sum_count}, at::dtype(at::kDouble).device(device))) {
  std::vector<int64_t> tensor_of;
  std::map<int64_t, std::vector<int64_t>> primaries;
  size_t most = 0;
  for (const Source& slice : slices) {
    if (slice.is_primary) {
      primaries[slice.tensor].push_back(std::ssize(tensor_of));
      most = std::max(most, primaries[slice.tensor].size());
    }
    tensor_of.push_back(slice.tensor);
  }
  std::vector<int64_t> tensors;
  std::vector<int64_t> terms;
  for (auto& [tensor, own] : primaries) {
    tensors.push_back(tensor);
    own.resize(most, std::ssize(slices));
    terms.insert(terms.end(), own.begin(), own.end());
  }
  tensor_of_ = at::tensor(tensor_of, at::kLong).to(device);
  tensors_ = at::tensor(tensors, at::kLong).to(device);
  terms_ = at::tensor(terms, at::kLong).to(device);
}

void SliceSums::write_to(const at::Tensor& totals) const {
  if (tensors_.numel() == 0) return;
  const at::Tensor own = sums_.index_select(0, terms_).view({tensors_.numel(), -1, sums_.size(1)}).sum(1);
  totals.narrow(1, 0, sums_.size(1)).index_copy_(0, tensors_.to(totals.device()), own.to(totals.device()));
}

void SliceSums::read_from(const at::Tensor& totals) const {
  if (sums_.numel() == 0) return;
  sums_.slice(0, 0, -1).copy_(totals.to(sums_.device()).narrow(1, 0, sums_.size(1)).index_select(0, tensor_of_));
}

}  // namespace drawbar::engine
