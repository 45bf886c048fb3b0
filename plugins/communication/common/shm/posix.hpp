// Small POSIX helpers: errno as an exception, and an owned file descriptor.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <drawbar/sdk/plugin.hpp>
#include <system_error>
#include <utility>

#include "communication/common/waiting.hpp"

namespace drawbar::communication {

// How often a waiting rank checks that its peers are still alive.
constexpr std::chrono::milliseconds liveness_interval{50};

template <class Result>
Result checked(Result result, const char* action) {
  if (result < 0) throw sdk::Error(std::string("cannot ") + action + ": " + std::generic_category().message(errno));
  return result;
}

class File {
 public:
  explicit File(int descriptor) : descriptor_(descriptor) {}
  File(File&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  File& operator=(File&&) = delete;
  ~File() {
    if (descriptor_ >= 0) close(descriptor_);
  }
  int get() const { return descriptor_; }

 private:
  int descriptor_;
};

}  // namespace drawbar::communication
