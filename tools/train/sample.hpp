// Generates text with a model.
#pragma once

#include "train/gpt.hpp"
#include "train/request.hpp"

namespace drawbar::train {

// Returns the prompt, which must not be empty, and the model's continuation up to the end-of-text token. Control
// characters that a terminal might act on become dots.
std::string sample_text(const Gpt& model, const ModelSource& source, std::vector<int64_t> tokens,
                        const Sampling& sampling);

}  // namespace drawbar::train
