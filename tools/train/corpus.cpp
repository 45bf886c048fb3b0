#include "train/corpus.hpp"

#include <ATen/ops/empty.h>

#include "drawbar/error.hpp"
#include "process/files.hpp"

namespace drawbar::train {
namespace {

constexpr uint64_t most_text_bytes = uint64_t{8} << 30U;
constexpr size_t most_validation_tokens = size_t{1} << 20U;

std::shared_ptr<const std::string> read_tokens(const std::filesystem::path& file, const std::string& flag,
                                               int64_t vocabulary) {
  auto bytes = std::make_shared<const std::string>(process::read_file(file, "text for " + flag, most_text_bytes));
  const auto outside =
      std::ranges::find_if(*bytes, [&](unsigned char token) { return std::cmp_greater_equal(token, vocabulary); });
  if (outside == bytes->end()) return bytes;
  throw InputError(file.string() + ": " + flag + " holds the byte " +
                   std::to_string(static_cast<unsigned char>(*outside)) + ", but the model's vocab_size is " +
                   std::to_string(vocabulary) + "; use a model with 256 or more");
}

void require_samples(const Samples& samples, int64_t needed, int64_t context, const std::string& what,
                     const std::string& fix) {
  if (std::cmp_greater_equal(samples.size(), needed)) return;
  throw InputError(what + " is too short: it has " + std::to_string(samples.tokens().size()) + " tokens, and needs " +
                   std::to_string((needed * context) + 1) + "; " + fix);
}

}  // namespace

Samples::Samples(std::shared_ptr<const std::string> bytes, size_t first, size_t count, size_t context)
    : bytes_(std::move(bytes)),
      tokens_(reinterpret_cast<const unsigned char*>(bytes_->data()) + first, count),
      context_(context) {}

at::Tensor Samples::get(size_t index) const {
  const std::span<const unsigned char> tokens = tokens_.subspan(index * context_, context_ + 1);
  at::Tensor sample = at::empty({std::ssize(tokens)}, at::kLong);
  std::ranges::copy(tokens, sample.data_ptr<int64_t>());
  return sample;
}

Corpus load_corpus(const CorpusRequest& request) {
  const auto context = static_cast<size_t>(request.context);
  const auto text = read_tokens(request.data, "--data", request.vocabulary);
  const size_t held_out = request.validation_data ? 0 : std::min(text->size() / 10, most_validation_tokens);
  Corpus corpus{Samples(text, 0, text->size() - held_out, context),
                Samples(text, text->size() - held_out, held_out, context)};
  require_samples(corpus.training, request.global_batch, request.context,
                  request.data.string() + ": the training part of --data",
                  "give more text, or lower --context or \"train_batch_size\"");
  std::string validation_name = request.data.string() + ": the last tenth of --data, which is kept for validation,";
  if (request.validation_data) {
    const auto validation = read_tokens(*request.validation_data, "--val-data", request.vocabulary);
    corpus.validation = Samples(validation, 0, validation->size(), context);
    validation_name = request.validation_data->string() + ": --val-data";
  }
  if (request.evaluates) {
    require_samples(corpus.validation, 1, request.context, validation_name,
                    "give more text, lower --context, or add --no-eval");
  }
  return corpus;
}

}  // namespace drawbar::train
