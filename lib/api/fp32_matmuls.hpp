// On a CPU without bf16 or fp16 instructions, LibTorch's 16-bit matmuls are tens of times slower than its fp32 ones.
#pragma once

#include <c10/core/ScalarType.h>

#include <atomic>

namespace drawbar::runtime {

// While one lives, LibTorch's CPU matmuls, convolutions and attention in `dtype` cast their inputs to fp32, compute,
// and round the result. That holds for all threads. It does nothing if the CPU has fast matmuls in that dtype.
class Fp32Matmuls {
 public:
  explicit Fp32Matmuls(at::ScalarType dtype);
  Fp32Matmuls(Fp32Matmuls&&) = delete;
  ~Fp32Matmuls();

 private:
  std::atomic<int>* users_ = nullptr;
};

}  // namespace drawbar::runtime
