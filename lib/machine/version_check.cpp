// LibTorch has no stable C++ ABI, so another version than the one built against would misbehave at random.
#include <torch/version.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>

// The result's bytes, from the top, are major, minor and patch. The symbol is weak, since releases before 2.9 lack it.
extern "C" [[gnu::weak]] uint64_t aoti_torch_abi_version();

namespace drawbar::machine {
namespace {

// This runs before the library's own static initializers, which already call into LibTorch.
[[gnu::constructor(101)]] void refuse_other_libtorch() {
  const uint64_t loaded = aoti_torch_abi_version != nullptr ? aoti_torch_abi_version() : 0;
  const auto major = static_cast<int>(loaded >> 56U);
  const auto minor = static_cast<int>((loaded >> 48U) & 0xFFU);
  if (major == TORCH_VERSION_MAJOR && minor == TORCH_VERSION_MINOR) return;
  std::fprintf(
      stderr,
      "error: Drawbar was built with LibTorch %d.%d, but %d.%d is loaded; rebuild it, or restore that LibTorch\n",
      TORCH_VERSION_MAJOR, TORCH_VERSION_MINOR, major, minor);
  _exit(1);
}

}  // namespace
}  // namespace drawbar::machine
