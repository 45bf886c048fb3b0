// Adds up an optimizer's per-slice sums, such as Lamb's norms, into totals for whole tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace drawbar::engine {

// All slices of one SliceSums have equally many sums. The order of additions is fixed, and nothing here waits for a
// GPU.
class SliceSums {
 public:
  struct Source {
    int64_t total;  // where its tensor's totals start, in the flat array of all
    bool is_primary;
  };

  SliceSums(const std::vector<Source>& slices, int64_t sum_count, at::Device device);

  double* of(size_t slice) const { return sums_.data_ptr<double>() + (static_cast<int64_t>(slice) * sums_.size(1)); }

  void clear() const { sums_.zero_(); }

  // Writes this rank's part of its tensors' totals, and adds each tensor's leading sums to `model_totals`.
  void write_to(const at::Tensor& totals, const at::Tensor& model_totals) const;

  // Gives each slice the totals of its tensor.
  void read_from(const at::Tensor& totals) const;

 private:
  at::Tensor sums_;           // a row for each slice, and one of zeros
  at::Tensor slice_totals_;   // each slice's `total`
  at::Tensor tensor_totals_;  // the `total` of each tensor that has a primary slice on this rank
  at::Tensor terms_;          // the rows of each such tensor's primary slices, padded with the row of zeros
};

}  // namespace drawbar::engine
