#include "train/corpus.hpp"

#include <ATen/ops/tensor.h>

#include "drawbar/error.hpp"
#include "drawbar/util/files.hpp"

namespace drawbar::train {
namespace {

constexpr size_t most_validation_tokens = size_t{1} << 20U;

void require_samples(const Samples& samples, int64_t needed, int64_t context, const std::string& what,
                     const std::string& fix) {
  if (std::cmp_greater_equal(samples.size(), needed)) return;
  throw InputError(what + " is too short: it has " + std::to_string(samples.token_count()) + " tokens, and needs " +
                   std::to_string((needed * context) + 1) + "; " + fix);
}

}  // namespace

Samples::Samples(std::shared_ptr<const Tokens> tokens, size_t first, size_t count, size_t context)
    : tokens_(std::move(tokens)), first_(first), count_(count), context_(context) {}

at::Tensor Samples::get(size_t index) const { return at::tensor(tokens_of(index), at::kLong); }

std::vector<int64_t> Samples::tokens_of(size_t index) const {
  std::vector<int64_t> tokens(context_ + 1);
  tokens_->read(first_ + (index * context_), tokens);
  return tokens;
}

Corpus load_corpus(const DataRequest& request, const ModelSource& model, int64_t global_batch, bool evaluates) {
  const auto context = static_cast<size_t>(model.context);
  const auto open = [&](const std::filesystem::path& path, const char* flag) {
    return std::make_shared<const Tokens>(path, flag, request, model);
  };
  const std::filesystem::path path = request.data.value_or(util::shared_folder() / "demo.txt");
  const auto tokens = open(path, "--data");
  const size_t held_out = request.validation_data ? 0 : std::min(tokens->size() / 10, most_validation_tokens);
  Corpus corpus{Samples(tokens, 0, tokens->size() - held_out, context),
                Samples(tokens, tokens->size() - held_out, held_out, context)};
  require_samples(corpus.training, global_batch, model.context, path.string() + ": the training part of --data",
                  "give more text, or lower --context or \"train_batch_size\"");
  std::string validation_name = path.string() + ": the last tenth of --data, which is kept for validation,";
  if (request.validation_data) {
    const auto validation = open(*request.validation_data, "--val-data");
    corpus.validation = Samples(validation, 0, validation->size(), context);
    validation_name = request.validation_data->string() + ": --val-data";
  }
  if (evaluates) {
    require_samples(corpus.validation, 1, model.context, validation_name,
                    "give more text, lower --context, or add --no-eval");
  }
  return corpus;
}

}  // namespace drawbar::train
