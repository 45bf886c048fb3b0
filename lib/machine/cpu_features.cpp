#include "machine/cpu_features.hpp"

#include "drawbar/machine.hpp"

#ifdef __aarch64__
#include <sys/auxv.h>
#endif

namespace drawbar::machine {
namespace {

CpuFeatures detect() {
  CpuFeatures features;
#ifdef __x86_64__
  features.has_bf16 = __builtin_cpu_supports("avx512bf16");
  features.has_amx = __builtin_cpu_supports("amx-bf16");
  features.is_intel_with_fp16 = __builtin_cpu_is("intel") && __builtin_cpu_supports("avx512fp16");
#elif defined(__aarch64__)
  features.has_bf16 = (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0;
#endif
  return features;
}

}  // namespace

const CpuFeatures& cpu_features() {
  static const CpuFeatures features = detect();
  return features;
}

}  // namespace drawbar::machine

bool drawbar::cpu_has_fast_bf16() { return machine::cpu_features().has_fast_bf16(); }
