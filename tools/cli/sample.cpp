#include "train/sample.hpp"

#include <iostream>
#include <utility>

#include "cli/commands.hpp"
#include "drawbar/util/files.hpp"

namespace drawbar::cli {

int sample(const SampleRequest& request) {
  const train::ModelSource source = train::read_model(request.model);
  if (source.weights.empty())
    throw InputError(request.model.string() + ": it holds no weights; name a folder that `drawbar export` has written");
  util::require_utf8(request.prompt, "--prompt");
  const std::vector<text::Token> prompt = source.tokenizer->encode(request.prompt);
  if (std::cmp_greater_equal(std::ranges::max(prompt), source.shape.vocabulary)) {
    throw InputError("--prompt gives the token " + std::to_string(std::ranges::max(prompt)) +
                     ", but the model's vocab_size is " + std::to_string(source.shape.vocabulary) + "; change it");
  }
  train::Gpt model(source.shape, Config::parse("{}"));
  model.load(source.weights);
  model.fill_in();
  std::cout << train::sample_text(model, source, {prompt.begin(), prompt.end()}, request) << '\n';
  return 0;
}

}  // namespace drawbar::cli
