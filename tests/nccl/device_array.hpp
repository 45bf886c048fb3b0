// A test buffer of floats on a GPU, with its own stream.
#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "ranks.hpp"

namespace drawbar::test {

using Floats = std::vector<float>;

// Only its own stream writes and reads it, so a collective gives the right result only if it is ordered with that
// stream at both ends. The memory is never freed, since that would synchronize the device.
class DeviceArray {
 public:
  DeviceArray(int gpu, Floats values) : gpu_(gpu), first_values_(std::move(values)) {
    CHECK(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking) == cudaSuccess);
    CHECK(cudaMalloc(&data_, bytes()) == cudaSuccess);
    CHECK(cudaMemcpyAsync(data_, first_values_.data(), bytes(), cudaMemcpyHostToDevice, stream_) == cudaSuccess);
  }

  Floats read() const {
    Floats values(first_values_.size());
    CHECK(cudaMemcpyAsync(values.data(), data_, bytes(), cudaMemcpyDeviceToHost, stream_) == cudaSuccess);
    CHECK(cudaStreamSynchronize(stream_) == cudaSuccess);
    return values;
  }

  cudaStream_t stream() const { return stream_; }
  drawbar_buffer all() const { return {data_, std::ssize(first_values_), DRAWBAR_FP32, {DRAWBAR_CUDA, gpu_}}; }
  drawbar_buffer part(int64_t first, int64_t count) const { return drawbar_subrange(all(), first, count); }

  drawbar_collective describe(int32_t kind, drawbar_buffer send, drawbar_buffer receive) const {
    drawbar_collective collective = drawbar_describe(kind, "numbers", send, receive);
    collective.stream = stream_;
    return collective;
  }
  drawbar_collective sum() const { return describe(DRAWBAR_ALL_REDUCE, {}, all()); }

 private:
  size_t bytes() const { return first_values_.size() * sizeof(float); }

  int gpu_;
  Floats first_values_;
  cudaStream_t stream_ = nullptr;
  void* data_ = nullptr;
};

}  // namespace drawbar::test
