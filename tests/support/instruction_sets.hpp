// Repeats a test for each SIMD instruction set.
#pragma once

#include <hwy/targets.h>

#include "support/check.hpp"

namespace drawbar::test {

// Runs `body` once for each instruction set that this CPU has. Plugins share the Highway library, so they follow.
inline void for_each_instruction_set(const std::function<void()>& body) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    INFO("instruction set ", std::string(hwy::TargetName(target)));
    on_ranks(1, [&] {
      hwy::SetSupportedTargetsForTest(target);
      body();
    });
  }
}

}  // namespace drawbar::test
