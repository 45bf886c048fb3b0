#pragma once

#include <torch/nn/module.h>
#include <torch/nn/options/embedding.h>

#include "drawbar/model.hpp"

namespace drawbar::nn {

// torch's EmbeddingBag, with the table cut by columns over a tensor-parallel group. The first ranks get one column more
// if the cut is uneven. `max_norm` and `scale_grad_by_freq` are refused.
class EmbeddingBag1DImpl : public torch::nn::Module, public SelfDescribing {
 public:
  // A `_weight` among the options is the whole table. Fresh weights do not depend on the cut, if all ranks have one
  // seed.
  EmbeddingBag1DImpl(const torch::nn::EmbeddingBagOptions& options, const Config& config,
                     const ModelParallel& layout = {});

  // All ranks of the group bring the same input, and get all columns.
  at::Tensor forward(const at::Tensor& indices, const at::Tensor& offsets = {},
                     const at::Tensor& per_sample_weights = {});

  int64_t first_column() const { return first_column_; }
  void describe(NamedTensors& model) const override;

  at::Tensor weight;  // this rank's columns

 private:
  Layer layer_;
  int64_t columns_;
  int64_t first_column_;
  bool is_sparse_;
};

TORCH_MODULE(EmbeddingBag1D);

}  // namespace drawbar::nn
