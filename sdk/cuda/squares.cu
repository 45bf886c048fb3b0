#include "cuda/pass.cuh"
#include "cuda/squares.hpp"

namespace drawbar::cuda {
namespace {

struct Squares {
  static constexpr int sum_count = 1;

  DRAWBAR_HOST_DEVICE Sums<1> operator()(const Range& range, const Share& share) const {
    double sum = 0;
    share.for_each<8>([&](auto elements) {
      for (const double value : elements.load_gradient(range)) sum += value * value;
    });
    return {sum};
  }
};

struct Checksum {
  static constexpr int sum_count = 1;

  DRAWBAR_HOST_DEVICE Sums<1> operator()(const Range& range, const Share& share) const {
    double sum = 0;
    share.for_each<8>([&](auto elements) {
      auto place = static_cast<uint32_t>(elements.first);
      for (const double value : elements.load_gradient(range))
        sum += value * (1 + (drawbar_random_bits(0, place++) & 0xFFFFU));
    });
    return {sum};
  }
};

template <class Work>
void add_sums(const std::vector<drawbar_buffer>& buffers, double* sums, void* stream) {
  std::vector<Range> ranges;
  for (const drawbar_buffer& buffer : buffers) {
    if (buffer.count > 0)
      ranges.push_back({.gradient = buffer.data, .sums = sums, .count = buffer.count, .gradient_type = buffer.type});
    ++sums;
  }
  if (!ranges.empty()) run_pass(Stream(buffers[0].device, stream), ranges, Work());
}

}  // namespace

void add_squares(const std::vector<drawbar_buffer>& buffers, double* sums, void* stream) {
  add_sums<Squares>(buffers, sums, stream);
}

void add_checksums(const std::vector<drawbar_buffer>& buffers, double* sums, void* stream) {
  add_sums<Checksum>(buffers, sums, stream);
}

}  // namespace drawbar::cuda
