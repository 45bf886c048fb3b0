#include "drawbar/util/log.hpp"

#include <unistd.h>

#include <boost/algorithm/string/join.hpp>
#include <iostream>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "base/log_rank.hpp"

namespace drawbar::util {
namespace {

bool are_notes_muted = false;
int (*own_rank)() = [] { return 0; };

std::mutex log_mutex;
std::vector<std::string> held_warnings;

std::function<void(std::string_view)>& log_sink() {
  static std::function<void(std::string_view)> sink;
  return sink;
}

// The caller holds log_mutex.
bool is_new_line(const std::string& line) {
  static std::set<std::string> seen;
  return seen.insert(line).second;
}

}  // namespace

void set_log_sink(std::function<void(std::string_view)> sink) { log_sink() = std::move(sink); }

void print(std::string_view line) {
  if (log_sink()) return log_sink()(line);
  // The line is written at once, so that the lines of different ranks do not mix.
  std::cerr << ((isatty(STDERR_FILENO) != 0 ? "\r\033[K" : "") + std::string(line) + "\n");
}

void mute_notes() { are_notes_muted = true; }

void note(const std::string& message) {
  const std::scoped_lock lock(log_mutex);
  if (!are_notes_muted && own_rank() == 0 && is_new_line("note: " + message)) print("note: " + message);
}

void warn(const std::string& message) {
  const std::scoped_lock lock(log_mutex);
  if (is_new_line(message)) own_rank() == 0 ? print("warning: " + message) : held_warnings.push_back(message);
}

std::vector<std::string> take_held_warnings() {
  const std::scoped_lock lock(log_mutex);
  return std::exchange(held_warnings, {});
}

void warn_for(int rank, const std::string& message) {
  const std::scoped_lock lock(log_mutex);
  if (is_new_line(message)) print("warning: rank " + std::to_string(rank) + ": " + message);
}

std::string quote(std::string_view text) {
  constexpr size_t longest = 200;
  if (text.size() > longest) {
    return quote(text.substr(0, longest / 2)) + "..." + quote(text.substr(text.size() - (longest / 2)));
  }
  constexpr std::string_view digits = "0123456789abcdef";
  std::string out = "\"";
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte < ' ' || byte == 0x7F) {
      out += {'\\', 'x', digits[byte / 16], digits[byte % 16]};
    } else {
      out += c;
    }
  }
  return out + '"';
}

std::string listed(std::span<const std::string> words) {
  return words.empty() ? "none" : boost::join(std::vector(words.begin(), words.end()), ", ");
}

}  // namespace drawbar::util

void drawbar::base::set_log_rank(int (*rank)()) noexcept { util::own_rank = rank; }
