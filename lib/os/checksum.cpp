#include "drawbar/util/checksum.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <iomanip>
#include <sstream>

namespace drawbar::util {

struct Checksum::State {
  XXH3_state_t hash{};
};

Checksum::Checksum() : state_(std::make_shared<State>()) { XXH3_64bits_reset(&state_->hash); }

Checksum& Checksum::add(std::span<const std::byte> bytes) {
  XXH3_64bits_update(&state_->hash, bytes.data(), bytes.size());
  return *this;
}

std::string Checksum::text() const {
  std::ostringstream digits;
  digits << std::hex << std::setfill('0') << std::setw(16) << XXH3_64bits_digest(&state_->hash);
  return digits.str();
}

uint64_t checksum_of(std::span<const std::byte> bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

}  // namespace drawbar::util
