#pragma once

#include <torch/nn/module.h>
#include <torch/nn/options/embedding.h>

#include "drawbar/model.hpp"

namespace drawbar::nn {

// torch's EmbeddingBag, with the table sharded by columns over a tensor-parallel group. If the columns do not divide
// evenly, the first ranks get one more. `max_norm` and `scale_grad_by_freq` are not supported.
class EmbeddingBag1DImpl : public torch::nn::Module, public SelfDescribing {
 public:
  // The option `_weight`, if given, is the full table. If all ranks use the same seed, the initial weights do not
  // depend on the number of ranks.
  EmbeddingBag1DImpl(const torch::nn::EmbeddingBagOptions& options, const Config& config,
                     const ModelParallel& layout = {});

  // All ranks of the group pass the same input, and each gets all columns of the output.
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
