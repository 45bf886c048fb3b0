#pragma once

#include <span>

#include "train/gpt.hpp"

namespace drawbar::train {

// The prompt, which must not be empty, and `length` more bytes. Those that a terminal might act on become dots.
std::string sample_text(const Gpt& model, std::span<const int64_t> prompt, int64_t length, int64_t context,
                        uint64_t seed);

}  // namespace drawbar::train
