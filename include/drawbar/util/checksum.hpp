// The checksum that checkpoints use.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

namespace drawbar::util {

// A 64-bit XXH3 hash. `text` formats it as `xxhsum -H3` does.
class Checksum {
 public:
  Checksum();

  Checksum& add(std::span<const std::byte> bytes);
  Checksum& add(std::string_view text) { return add(std::as_bytes(std::span(text))); }
  std::string text() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

// The same hash as a number, for bytes that are all at hand.
uint64_t checksum_of(std::span<const std::byte> bytes);

}  // namespace drawbar::util
