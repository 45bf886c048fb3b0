// What this CPU can do in 16-bit floating point.
#pragma once

namespace drawbar::machine {

struct CpuFeatures {
  bool has_bf16 = false;
  bool has_amx = false;
  bool is_intel_with_fp16 = false;  // Sapphire Rapids and later

  // Those Xeons leave bf16 to AMX, which a virtual machine may hide. Their vector units do it at half of fp32's rate.
  bool has_fast_bf16() const { return has_bf16 && (has_amx || !is_intel_with_fp16); }
};

const CpuFeatures& cpu_features();

}  // namespace drawbar::machine
