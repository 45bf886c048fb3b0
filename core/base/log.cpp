#include "drawbar/util/log.hpp"

#include <unistd.h>

#include <boost/algorithm/string/join.hpp>
#include <iostream>
#include <mutex>
#include <set>
#include <vector>

#include "drawbar/world.hpp"

namespace drawbar::util {
namespace {

bool are_notes_muted = false;

void print_once(const std::string& line) {
  static std::mutex mutex;
  static std::set<std::string> printed;
  const std::scoped_lock lock(mutex);
  if (rank() == 0 && printed.insert(line).second) print(line);
}

}  // namespace

void print(std::string_view line) {
  // One write, so that the lines of different ranks do not mix.
  std::cerr << ((isatty(STDERR_FILENO) != 0 ? "\r\033[K" : "") + std::string(line) + "\n");
}

void mute_notes() { are_notes_muted = true; }

void note(const std::string& message) {
  if (!are_notes_muted) print_once("note: " + message);
}

void warn(const std::string& message) { print_once("warning: " + message); }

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
