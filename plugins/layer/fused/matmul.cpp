#include "matmul.hpp"

namespace drawbar::fused {

void matmul(const drawbar_host& host, const Matmul& op) {
#ifdef DRAWBAR_HAS_ONEDNN
  bool prefers_mkl = false;
#ifdef __x86_64__
  if (!op.left.values.is_bf16 && !op.out.values.is_bf16 && op.batch == 1) {
    // The host's matmul is LibTorch's, which is MKL in fp32. On Intel CPUs MKL beats oneDNN at large sizes (by 13% of a
    // GPT-2 step on Emerald Rapids). On AMD CPUs, and at small sizes, it does not.
    constexpr int64_t large = 1 << 26;
    prefers_mkl = __builtin_cpu_is("intel") && op.out.rows * op.out.columns * op.left.columns >= large;
    // With AVX2 alone, oneDNN's matmul primitive does not pack a right factor that is not transposed, and loses up to
    // half its rate to cache misses. Its sgemm does pack.
    if (!prefers_mkl && !__builtin_cpu_supports("avx512f") && !op.right.is_transposed) return onednn_sgemm(op);
  }
#endif
  if (!prefers_mkl) return onednn_matmul(op);
#endif
  host_matmul(host, op);
}

}  // namespace drawbar::fused
