#include "matmul.hpp"

namespace drawbar::fused {

void matmul(const drawbar_host& host, const Matmul& op) {
#ifdef DRAWBAR_HAS_ONEDNN
  // The host's matmul is LibTorch's, which is MKL in fp32. On Intel CPUs MKL beats oneDNN at large sizes (by 13% of a
  // GPT-2 step on Emerald Rapids). On AMD CPUs it does so only without AVX-512 and for a right factor that is not
  // transposed, where oneDNN loses up to half its rate. oneDNN's sgemm is no way out: it may run its reference code.
  bool prefers_mkl = false;
#ifdef __x86_64__
  const int64_t size = op.out.rows * op.out.columns * op.left.columns;
  const bool is_slow_in_onednn = !__builtin_cpu_supports("avx512f") && !op.right.is_transposed && size >= 1 << 24;
  prefers_mkl = !op.left.values.is_bf16 && !op.out.values.is_bf16 && op.batch == 1 &&
                (is_slow_in_onednn || (__builtin_cpu_is("intel") && size >= 1 << 26));
#endif
  const bool is_emulated = op.left.values.is_bf16 && host.has_fast_matmul({DRAWBAR_CPU, 0}, DRAWBAR_BF16) == 0;
  if (!prefers_mkl && !is_emulated) return onednn_matmul(op);
#endif
  host_matmul(host, op);
}

}  // namespace drawbar::fused
