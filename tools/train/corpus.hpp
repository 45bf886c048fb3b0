#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <optional>
#include <span>
#include <string>

namespace drawbar::train {

// Text as a dataset. With context T, sample i is tokens i*T to (i+1)*T, both included.
class Samples {
 public:
  Samples() = default;
  Samples(std::shared_ptr<const std::string> bytes, size_t first, size_t count, size_t context);

  size_t size() const { return tokens_.empty() ? 0 : (tokens_.size() - 1) / context_; }
  at::Tensor get(size_t index) const;
  std::span<const unsigned char> tokens() const { return tokens_; }

 private:
  std::shared_ptr<const std::string> bytes_;
  std::span<const unsigned char> tokens_;
  size_t context_ = 1;
};

struct CorpusRequest {
  std::filesystem::path data;
  std::optional<std::filesystem::path> validation_data;
  int64_t context = 1;
  int64_t vocabulary = 1;
  int64_t global_batch = 1;
  bool evaluates = true;
};

struct Corpus {
  Samples training;
  Samples validation;
};

// Tokens are the files' bytes, as they are. Throws InputError if there are too few.
Corpus load_corpus(const CorpusRequest& request);

}  // namespace drawbar::train
