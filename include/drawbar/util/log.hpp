// Messages on stderr, and helpers for writing them.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace drawbar::util {

// One line on stderr, replacing any progress bar there.
void print(std::string_view line);

// From now on `sink` gets each line in place of stderr, unless it is empty. No other thread may be printing.
void set_log_sink(std::function<void(std::string_view line)> sink);

// Printed by rank 0 alone, and each text once. Other ranks hold their warnings until an engine brings them to rank 0.
void note(const std::string& message);
void warn(const std::string& message);
std::vector<std::string> take_held_warnings();
void warn_for(int rank, const std::string& message);

// Drops all later notes; warnings are still printed.
void mute_notes();

// The text in double quotes, with control characters escaped and a long middle cut.
std::string quote(std::string_view text);

// "a, b, c", or "none".
std::string listed(std::span<const std::string> words);

}  // namespace drawbar::util
