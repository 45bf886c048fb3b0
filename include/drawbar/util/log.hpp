// Messages on stderr, and helpers for writing them.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace drawbar::util {

// Prints one line on stderr, replacing any progress bar there.
void print(std::string_view line);

// Sends all later lines to `sink` instead of stderr. An empty sink restores stderr. No other thread may be printing.
void set_log_sink(std::function<void(std::string_view line)> sink);

// Only rank 0 prints notes and warnings, and each text only once. Other ranks hold their warnings until an engine
// forwards them to rank 0.
void note(const std::string& message);
void warn(const std::string& message);
std::vector<std::string> take_held_warnings();
void warn_for(int rank, const std::string& message);

// Drops all later notes; warnings are still printed.
void mute_notes();

// Returns the text in double quotes, with control characters escaped. A long text loses its middle.
std::string quote(std::string_view text);

// Joins the words as "a, b, c", or returns "none" if there are none.
std::string listed(std::span<const std::string> words);

}  // namespace drawbar::util
