// Compiles the kernels for every instruction set. Highway includes this file once for each, and parsing its headers
// that often is the larger cost, so all kernels share one translation unit.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "layer/fused/dispatch.cpp"
#include <hwy/foreach_target.h>

// NOLINTBEGIN(bugprone-suspicious-include)
#include "kernels/attention.cpp"
#include "kernels/cross_entropy.cpp"
#include "kernels/gelu.cpp"
#include "kernels/layer_norm.cpp"
#include "kernels/linear_4bit.cpp"
#include "kernels/rotary.cpp"
#include "kernels/rows.cpp"
#include "kernels/swiglu.cpp"
// NOLINTEND(bugprone-suspicious-include)
