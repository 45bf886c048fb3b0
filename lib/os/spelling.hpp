// The "did you mean" of error messages.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace drawbar::os {

// The candidate that `word` is most likely a misspelling of.
std::optional<std::string> nearest(std::string_view word, std::span<const std::string> candidates);

}  // namespace drawbar::os
