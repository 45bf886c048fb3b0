#include "train/sample.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/tensor.h>

#include <boost/locale/encoding_utf.hpp>

namespace drawbar::train {
namespace {

constexpr int64_t byte_values = 256;
constexpr double temperature = 0.8;

std::string printable(const std::vector<int64_t>& bytes) {
  std::u32string text = boost::locale::conv::utf_to_utf<char32_t>(std::string(bytes.begin(), bytes.end()));
  const auto is_control = [](char32_t c) { return (c < U' ' && c != U'\n' && c != U'\t') || (c >= 0x7F && c < 0xA0); };
  std::erase(text, U'\r');
  std::ranges::replace_if(text, is_control, U'.');
  return boost::locale::conv::utf_to_utf<char>(text);
}

}  // namespace

std::string sample_text(const Gpt& model, std::span<const int64_t> prompt, int64_t length, int64_t context,
                        uint64_t seed) {
  const at::NoGradGuard no_gradients;
  const at::Generator generator = at::detail::createCPUGenerator(seed);
  std::vector<int64_t> tokens(prompt.begin(), prompt.end());
  for (int64_t made = 0; made < length; ++made) {
    const at::Tensor window = at::tensor(tokens, at::kLong).slice(0, -context);
    const at::Tensor logits = model.next_token_logits(window).slice(0, 0, byte_values);
    if (!logits.isfinite().all().item<bool>()) break;
    tokens.push_back(logits.div(temperature).softmax(0).multinomial(1, false, generator).item<int64_t>());
  }
  return printable(tokens);
}

}  // namespace drawbar::train
