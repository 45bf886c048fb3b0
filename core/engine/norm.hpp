// The global gradient norm, which is also the overflow check, and clipping by it.
#pragma once

#include <span>

#include "engine/slice.hpp"
#include "tensor/disk.hpp"

namespace drawbar::engine {

// The constructor lists the gradients' buffers. With many small tensors, doing that in each step would take as long as
// reading them.
class GradientNorm {
 public:
  explicit GradientNorm(const std::vector<Slice>& own);

  // All ranks call. Returns the L2 norm of all ranks' primary gradients. It is finite exactly if every element is.
  // `counts` are summed over the ranks along with it, so that a GPU is waited for only once.
  double over(const ProcessGroup& world, at::Device device, std::span<double> counts = {}) const;

 private:
  std::vector<drawbar_buffer> host_chunks_;
  std::vector<drawbar_buffer> on_gpu_;
  std::vector<tensor::Job> on_disk_;  // replaces `host_chunks_` if any gradient is on a disk
  std::vector<at::Tensor> of_rows_;   // sparse gradients, whose memory changes in each step
  bool has_host_ = false;
};

// The factor that clips gradients of this norm to the limit. A limit of 0 turns clipping off.
inline double clipping_factor(double norm, double limit) {
  constexpr double guard = 1e-6;
  return limit > 0 ? std::min(1.0, limit / (norm + guard)) : 1;
}

}  // namespace drawbar::engine
