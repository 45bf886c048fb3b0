#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace drawbar::host {

// The candidate that `word` is most likely a misspelling of.
std::optional<std::string> nearest(std::string_view word, std::span<const std::string> candidates);

// "a, b, c", or "none".
std::string listed(std::span<const std::string> words);

}  // namespace drawbar::host
