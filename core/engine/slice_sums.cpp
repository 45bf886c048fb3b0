#include "engine/slice_sums.hpp"

#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <map>

namespace drawbar::engine {
namespace {

// The indices of `count` elements from each start on.
at::Tensor runs_from(const at::Tensor& starts, int64_t count, at::Device device) {
  return starts.unsqueeze(1).add(at::arange(count, starts.options())).flatten().to(device);
}

}  // namespace

SliceSums::SliceSums(const std::vector<Source>& slices, int64_t sum_count, at::Device device)
    : sums_(at::zeros({std::ssize(slices) + 1, sum_count}, at::dtype(at::kDouble).device(device))) {
  std::vector<int64_t> tensor_of;
  std::map<int64_t, std::vector<int64_t>> primaries;
  size_t most = 0;
  for (const Source& slice : slices) {
    if (slice.is_primary) {
      primaries[slice.total].push_back(std::ssize(tensor_of));
      most = std::max(most, primaries[slice.total].size());
    }
    tensor_of.push_back(slice.total);
  }
  std::vector<int64_t> tensors;
  std::vector<int64_t> terms;
  for (auto& [tensor, own] : primaries) {
    tensors.push_back(tensor);
    own.resize(most, std::ssize(slices));
    terms.insert(terms.end(), own.begin(), own.end());
  }
  slice_totals_ = at::tensor(tensor_of, at::kLong).to(device);
  tensor_totals_ = at::tensor(tensors, at::kLong).to(device);
  terms_ = at::tensor(terms, at::kLong).to(device);
}

void SliceSums::write_to(const at::Tensor& totals, const at::Tensor& model_totals) const {
  if (tensor_totals_.numel() == 0 || sums_.numel() == 0) return;
  const at::Tensor own =
      sums_.index_select(0, terms_).view({tensor_totals_.numel(), -1, sums_.size(1)}).sum(1).to(totals.device());
  totals.index_copy_(0, runs_from(tensor_totals_, sums_.size(1), totals.device()), own.flatten());
  if (model_totals.numel() > 0) model_totals.add_(own.narrow(1, 0, model_totals.numel()).sum(0));
}

void SliceSums::read_from(const at::Tensor& totals) const {
  if (sums_.numel() == 0) return;
  const at::Tensor own = totals.index_select(0, runs_from(slice_totals_, sums_.size(1), totals.device()));
  sums_.slice(0, 0, -1).view(-1).copy_(own);
}

}  // namespace drawbar::engine
