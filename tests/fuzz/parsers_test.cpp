#include <random>

#include "fuzz/targets.hpp"
#include "support/check.hpp"
#include "support/scratch.hpp"

namespace drawbar::test::parsers_test {
namespace {

std::string mutated(std::string bytes, std::mt19937& random) {
  constexpr std::array words{"-1", "0",  "9",    "1e999", "9223372036854775807", "null", "[]", "{}",
                             "\"", "\\", "\xFF", "\n"};
  for (size_t changes = 1 + (random() % 3); changes > 0 && !bytes.empty(); --changes) {
    const size_t at = random() % bytes.size();
    switch (random() % 5) {
      case 0: bytes[at] = static_cast<char>(bytes[at] ^ (1U << (random() % 8))); break;
      case 1: bytes.erase(at, random() % 8); break;
      case 2: bytes.insert(at, bytes.substr(random() % bytes.size(), random() % 40)); break;
      case 3: bytes.replace(at, 1, words.at(random() % words.size())); break;
      default: bytes.replace(std::min(bytes.size(), bytes.find_first_of("0123456789", at)), 1, words.at(random() % 6));
    }
  }
  return bytes;
}

TEST_CASE("every parser either refuses a mutated input or gives a valid result") {
  const Scratch scratch;
  for (const auto& [name, target] : fuzz_targets(source_folder(), scratch.path())) {
    CAPTURE(name);
    for (const std::string& seed : target.seeds) REQUIRE(run_target(target, seed, scratch.path()));
    constexpr unsigned trials = 2000;
    unsigned taken = 0;
    for (unsigned trial = 0; trial < trials; ++trial) {
      std::mt19937 random(trial);
      const std::string bytes = mutated(target.seeds[trial % target.seeds.size()], random);
      CAPTURE(trial);
      CHECK_NOTHROW(taken += run_target(target, bytes, scratch.path()) ? 1 : 0);
    }
    CHECK(taken > 0);
    CHECK(taken < trials);
  }
}

}  // namespace
}  // namespace drawbar::test::parsers_test
