// The training and validation samples of a run.
#pragma once

#include <ATen/core/Tensor.h>

#include "train/request.hpp"
#include "train/tokens.hpp"

namespace drawbar::train {

// Tokens as a dataset. With context T, sample i is tokens i*T to (i+1)*T, both included.
class Samples {
 public:
  Samples() = default;
  Samples(std::shared_ptr<const Tokens> tokens, size_t first, size_t count, size_t context);

  size_t size() const { return count_ == 0 ? 0 : (count_ - 1) / context_; }
  size_t token_count() const { return count_; }
  const Tokens& source() const { return *tokens_; }

  at::Tensor get(size_t index) const;
  std::vector<int64_t> tokens_of(size_t index) const;

 private:
  std::shared_ptr<const Tokens> tokens_;
  size_t first_ = 0;
  size_t count_ = 0;
  size_t context_ = 1;
};

struct Corpus {
  Samples training;
  Samples validation;
};

// Throws InputError if there are too few tokens for one global batch, or for an evaluation if there is to be one.
Corpus load_corpus(const DataRequest& request, const ModelSource& model, int64_t global_batch, bool evaluates);

}  // namespace drawbar::train
