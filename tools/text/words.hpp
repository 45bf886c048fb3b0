// GPT-2's pre-tokenizer.
#pragma once

#include <functional>
#include <string_view>

namespace drawbar::text {

// Cuts valid UTF-8 where GPT-2 does. No token spans two of the pieces.
void for_each_word(std::string_view text, const std::function<void(std::string_view)>& take);

}  // namespace drawbar::text
