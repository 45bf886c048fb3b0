#include "machine/cpu_features.hpp"

#include "support/check.hpp"

namespace drawbar::test::cpu_features_test {
namespace {

TEST_CASE("bf16 counts as fast only where it is no slower than fp32") {
  using Cpu = machine::CpuFeatures;
  const Cpu zen3{};
  const Cpu zen4{.has_bf16 = true};
  const Cpu sapphire_rapids{.has_bf16 = true, .has_amx = true, .is_intel_with_fp16 = true};
  const Cpu same_with_amx_hidden{.has_bf16 = true, .is_intel_with_fp16 = true};
  CHECK_FALSE(zen3.has_fast_bf16());
  CHECK(zen4.has_fast_bf16());
  CHECK(sapphire_rapids.has_fast_bf16());
  CHECK_FALSE(same_with_amx_hidden.has_fast_bf16());
}

}  // namespace
}  // namespace drawbar::test::cpu_features_test
