#include "train/sample.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/tensor.h>

#include <boost/locale/encoding_utf.hpp>

#include "drawbar/util/log.hpp"

namespace drawbar::train {
namespace {

std::string printable(const std::string& bytes) {
  std::u32string text = boost::locale::conv::utf_to_utf<char32_t>(bytes);
  const auto is_control = [](char32_t c) { return (c < U' ' && c != U'\n' && c != U'\t') || (c >= 0x7F && c < 0xA0); };
  std::erase(text, U'\r');
  std::ranges::replace_if(text, is_control, U'.');
  return boost::locale::conv::utf_to_utf<char>(text);
}

int64_t draw(const at::Tensor& logits_v, const Sampling& sampling, const at::Generator& generator) {
  if (sampling.temperature == 0) return logits_v.argmax().item<int64_t>();
  const auto [best, tokens] =
      logits_v.topk(sampling.top_k == 0 ? logits_v.numel() : std::min(sampling.top_k, logits_v.numel()));
  const at::Tensor odds = best.sub(best[0]).to(at::kDouble).div(sampling.temperature).exp();
  return tokens[odds.multinomial(1, false, generator).item<int64_t>()].item<int64_t>();
}

}  // namespace

std::string sample_text(const Gpt& model, const ModelSource& source, std::vector<int64_t> tokens,
                        const Sampling& sampling) {
  const at::NoGradGuard no_gradients;
  const at::Generator generator = at::detail::createCPUGenerator(static_cast<uint64_t>(sampling.seed));
  Gpt::Cache cache;
  for (int64_t made = 0; made < sampling.tokens; ++made) {
    // Once the context is full, every token moves to another position, and so all are read again.
    if (cache.length == source.context) cache.length = 0;
    const at::Tensor unread = at::tensor(tokens, at::kLong).slice(0, cache.length == 0 ? -source.context : -1);
    const at::Tensor logits = model.next_token_logits(unread, cache).slice(0, 0, source.tokenizer->size());
    if (!logits.isfinite().all().item<bool>()) {
      util::warn("the model gives numbers that are not finite, so its text ends here");
      break;
    }
    const int64_t token = draw(logits, sampling, generator);
    if (token == source.end_of_text()) break;
    tokens.push_back(token);
  }
  return printable(source.tokenizer->decode(tokens));
}

}  // namespace drawbar::train
