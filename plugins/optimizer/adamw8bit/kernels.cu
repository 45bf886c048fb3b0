// One warp updates one quantization block, so the block's scales need no shared memory.
#include "optimizer/common/gpu_pass.cuh"
#include "rule.hpp"

namespace drawbar::optimizer {
namespace {

constexpr int warp = 32;
constexpr int per_lane = quantization_block / warp;
static_assert(cuda::block_elements % quantization_block == 0);

// A lane's elements are `warp` apart, so that accesses coalesce.
struct Lane {
  int64_t first;
  std::array<float, per_lane> means{};
  std::array<float, per_lane> roots{};
  Scales largest{};
};

struct Update8bit {
  static constexpr int sum_count = 0;

  DRAWBAR_HOST_DEVICE static int8_t* stored_means(const cuda::Range& range) {
    return reinterpret_cast<int8_t*>(range.state[mean_codes]);
  }
  DRAWBAR_HOST_DEVICE static uint8_t* stored_roots(const cuda::Range& range) {
    return reinterpret_cast<uint8_t*>(range.state[root_codes]);
  }

  DRAWBAR_HOST_DEVICE Lane update(const cuda::Range& range, int64_t first) const {
    const int64_t block = first / quantization_block;
    const Scales units = Adam8bitRule::units_of({range.state[mean_scales][block], range.state[root_scales][block]});
    Lane lane{first};
    DRAWBAR_UNROLL
    for (size_t k = 0; k < per_lane; ++k) {
      const cuda::Elements<1> element{first + static_cast<int64_t>(k * warp)};
      if (element.first >= range.count) continue;
      auto weight = element.load_weights(range);
      rule.update(units, weight[0], element.load_gradient(range)[0] * gradient_scale,
                  stored_means(range)[element.first], stored_roots(range)[element.first], lane.means[k], lane.roots[k]);
      element.store_weights(range, weight);
      lane.largest = {fmaxf(lane.largest.mean, std::abs(lane.means[k])), fmaxf(lane.largest.root, lane.roots[k])};
    }
    return lane;
  }

  DRAWBAR_HOST_DEVICE static void encode(const cuda::Range& range, const Lane& lane, Scales scales) {
    const Scales factors = Adam8bitRule::factors_of(scales);
    DRAWBAR_UNROLL
    for (size_t k = 0; k < per_lane; ++k) {
      const int64_t i = lane.first + static_cast<int64_t>(k * warp);
      if (i >= range.count) continue;
      Adam8bitRule::encode(factors, drawbar_random_bits(range.random_key, range.offset + static_cast<uint32_t>(i)),
                           lane.means[k], lane.roots[k], stored_means(range)[i], stored_roots(range)[i]);
    }
    if (lane.first % warp != 0) return;
    range.state[mean_scales][lane.first / quantization_block] = scales.mean;
    range.state[root_scales][lane.first / quantization_block] = scales.root;
  }

  DRAWBAR_HOST_DEVICE void update_block(const cuda::Range& range, int64_t first, int own_lane) const {
#ifdef __CUDA_ARCH__
    const Lane lane = update(range, first + own_lane);
    // Every lane has read the old scales before one of them writes the new.
    __syncwarp();
    Scales scales = lane.largest;
    for (int distance = warp / 2; distance > 0; distance /= 2) {
      scales = {fmaxf(scales.mean, __shfl_xor_sync(~0U, scales.mean, distance)),
                fmaxf(scales.root, __shfl_xor_sync(~0U, scales.root, distance))};
    }
    encode(range, lane, scales);
#else
    // A CPU runs the threads one after another, so the first lane does the work of all.
    if (own_lane != 0) return;
    std::array<Lane, warp> lanes{};
    Scales scales{};
    for (int64_t next = first; Lane& lane : lanes) {
      lane = update(range, next++);
      scales = {fmaxf(scales.mean, lane.largest.mean), fmaxf(scales.root, lane.largest.root)};
    }
    for (const Lane& lane : lanes) encode(range, lane, scales);
#endif
  }

  DRAWBAR_HOST_DEVICE cuda::Sums<0> operator()(const cuda::Range& range, const cuda::Share& share) const {
    constexpr int64_t stride = cuda::block_threads / warp * quantization_block;
    for (int64_t first = share.first + (share.thread / warp * quantization_block); first < share.end; first += stride)
      update_block(range, first, share.thread % warp);
    return {};
  }

  Adam8bitRule rule;
  float gradient_scale;
};

}  // namespace

void update_8bit_on_gpu(const GpuStep& step, const Adam8bitRule& rule) {
  run_on_slices(step, 4, Update8bit{rule, step.gradient_scale});
}

}  // namespace drawbar::optimizer
