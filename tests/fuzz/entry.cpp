// The entry point for libFuzzer, which the script `run` builds. It works in the current folder, and FUZZ_TARGET names
// the parser.
#include <fstream>

#include "fuzz/targets.hpp"
#include "os/environment.hpp"

namespace {

drawbar::test::FuzzTarget& target() {
  using drawbar::os::variable;
  static auto chosen =
      drawbar::test::fuzz_targets(variable("FUZZ_SOURCE").value(), ".").at(variable("FUZZ_TARGET").value());
  return chosen;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's names
extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** /*arguments*/) {
  for (int number = 0; const std::string& seed : target().seeds)
    std::ofstream("corpus/seed-" + std::to_string(number++), std::ios::binary) << seed;
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* bytes, size_t count) {
  drawbar::test::run_target(target(), {bytes, count}, ".");
  return 0;
}
// NOLINTEND(readability-identifier-naming)
