// The "did you mean" of error messages.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace drawbar::os {

// Returns the candidate that `word` is most likely a misspelling of, if any is close.
std::optional<std::string> nearest(std::string_view word, std::span<const std::string> candidates);

}  // namespace drawbar::os
