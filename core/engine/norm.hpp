// The global gradient norm, which is also the overflow check, and clipping by it.
#pragma once

#include <map>
#include <span>

#include "engine/slice.hpp"
#include "tensor/disk.hpp"

namespace drawbar::engine {

// The constructor lists the gradients' buffers. With many small tensors, doing that in each step would take as long as
// reading them.
class GradientNorm {
 public:
  GradientNorm(const std::vector<Slice>& own, const Parameters& parameters);

  // All ranks call. Returns the sum of the squares of each global tensor's primary gradients, as tensor::download does.
  // A sum is finite exactly if every element is.
  at::Tensor sum_squares(const ProcessGroup& world, size_t tensors) const;

 private:
  // Gradients, each with the index of its global tensor.
  template <class Gradient>
  struct Listed {
    std::vector<Gradient> gradients;
    std::vector<int64_t> ids;

    void add(const Gradient& gradient, int64_t id) {
      gradients.push_back(gradient);
      ids.push_back(id);
    }
  };
  using Buffers = Listed<drawbar_buffer>;

  static void add_buffers(Buffers& buffers, const at::Tensor& gradient, int64_t id);
  static void add_squares(const Buffers& chunks, std::span<double> totals);

  at::Device device_;
  Buffers host_chunks_;
  std::map<at::ScalarType, Listed<at::Tensor>> on_gpu_;  // LibTorch's fused norm takes one dtype at a time
  Listed<tensor::Job> on_disk_;                          // replaces `host_chunks_` if any gradient is on a disk
  Listed<at::Tensor> of_rows_;                           // sparse gradients, whose memory changes in each step
  bool has_host_ = false;
};

// The factor that clips gradients of this norm to the limit. A limit of 0 turns clipping off.
inline double clipping_factor(double norm, double limit) {
  constexpr double guard = 1e-6;
  return limit > 0 ? std::min(1.0, limit / (norm + guard)) : 1;
}

}  // namespace drawbar::engine
