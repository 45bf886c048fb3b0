// Generates text with a model.
#pragma once

#include "train/gpt.hpp"
#include "train/request.hpp"

namespace drawbar::train {

// The prompt, which must not be empty, and what the model goes on with, up to the end of its text. Characters that a
// terminal might act on become dots.
std::string sample_text(const Gpt& model, const ModelSource& source, std::vector<int64_t> tokens,
                        const Sampling& sampling);

}  // namespace drawbar::train
