// Multi-tensor apply: how one kernel launch covers many tensors, and which thread of which block gets which elements.
// It compiles for the CPU too, so that it can be tested without a GPU.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <drawbar/abi/random.h>

#include <array>
#include <cstring>

#include "cuda/host_device.hpp"

namespace drawbar::cuda {

constexpr int block_threads = 256;
constexpr int64_t block_elements = 8192;
constexpr int most_ranges = 160;
constexpr int max_slots = 4;
constexpr uintptr_t load_bytes = 16;

template <int count>
using Sums = std::array<double, count>;

// The arrays of one slice. Those that a kernel does not use are null.
struct Range {
  const void* gradient = nullptr;
  float* master = nullptr;
  void* weight = nullptr;  // null in fp32, where the weight is the master
  std::array<float*, max_slots> state{};
  double* sums = nullptr;
  int64_t count = 0;
  drawbar_type gradient_type = DRAWBAR_FP32;
  drawbar_type weight_type = DRAWBAR_FP32;
  uint32_t random_key = 0;  // this and `offset` select the random bits, as in abi/random.h
  uint32_t offset = 0;

  DRAWBAR_HOST_DEVICE bool is_aligned() const {
    uintptr_t bits = reinterpret_cast<uintptr_t>(gradient) | reinterpret_cast<uintptr_t>(master) |
                     reinterpret_cast<uintptr_t>(weight);
    for (const float* values : state) bits |= reinterpret_cast<uintptr_t>(values);
    return bits % load_bytes == 0;
  }
};

// The tensors of one launch. It is passed as the kernel's argument, so a launch needs no allocation and no copy.
struct Table {
  std::array<Range, most_ranges> ranges{};
  std::array<int64_t, most_ranges + 1> first_block{};
  int size = 0;

  int64_t blocks() const { return first_block[static_cast<size_t>(size)]; }

  void add(const Range& range) {
    const auto index = static_cast<size_t>(size++);
    ranges[index] = range;
    first_block[index + 1] = first_block[index] + ((range.count + block_elements - 1) / block_elements);
  }

  DRAWBAR_HOST_DEVICE size_t range_of(int64_t block) const {
    size_t low = 0;
    for (auto high = static_cast<size_t>(size); high - low > 1;) {
      const size_t middle = (low + high) / 2;
      if (first_block[middle] <= block) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

// `n` neighbouring elements, which are loaded and stored at once.
template <int n>
struct Elements {
  static constexpr size_t size = n;
  using Floats = std::array<float, size>;

  template <class T>
  struct alignas(sizeof(T) * size < load_bytes ? sizeof(T) * size : load_bytes) Pack {
    std::array<T, size> items;
  };

  template <class T>
  DRAWBAR_HOST_DEVICE Floats load(const T* values) const {
    const Pack<T> pack = *reinterpret_cast<const Pack<T>*>(values + first);
    Floats floats{};
    for (size_t i = 0; i < size; ++i) floats[i] = static_cast<float>(pack.items[i]);
    return floats;
  }

  // Rounds to nearest even.
  template <class T>
  DRAWBAR_HOST_DEVICE void store(T* values, const Floats& floats) const {
    Pack<T> pack{};
    for (size_t i = 0; i < size; ++i) pack.items[i] = static_cast<T>(floats[i]);
    if constexpr (size == 1) {
      values[first] = pack.items[0];
    } else {
      using Vector = std::conditional_t<sizeof(pack) == sizeof(uint4), uint4, uint2>;
      static_assert(sizeof(pack) == sizeof(Vector));
      Vector bits{};
      memcpy(&bits, &pack, sizeof(bits));
#ifdef __CUDA_ARCH__
      __stwb(reinterpret_cast<Vector*>(values + first), bits);  // nvcc would split a plain store
#else
      *reinterpret_cast<Vector*>(values + first) = bits;
#endif
    }
  }

  // A block's threads all take the same branch, so one kernel serves every type at no cost.
  DRAWBAR_HOST_DEVICE Floats load_gradient(const Range& range) const {
    if (range.gradient_type == DRAWBAR_BF16) return load(static_cast<const __nv_bfloat16*>(range.gradient));
    if (range.gradient_type == DRAWBAR_FP16) return load(static_cast<const __half*>(range.gradient));
    return load(static_cast<const float*>(range.gradient));
  }

  DRAWBAR_HOST_DEVICE Floats load_weights(const Range& range) const {
    return range.master != nullptr ? load(range.master) : load(static_cast<const __nv_bfloat16*>(range.weight));
  }

  // Stores the new weights. If there is no master weight, they are rounded to bf16 stochastically.
  DRAWBAR_HOST_DEVICE void store_weights(const Range& range, Floats masters) const {
    for (size_t i = 0; i < size && range.master == nullptr; ++i) {
      const auto index = range.offset + static_cast<uint32_t>(first) + static_cast<uint32_t>(i);
      const uint32_t bits =
          uint32_t{drawbar_round_stochastically(masters[i], drawbar_random_bits(range.random_key, index))} << 16U;
      memcpy(&masters[i], &bits, sizeof(bits));
    }
    if (range.master != nullptr) store(range.master, masters);
    if (range.weight_type == DRAWBAR_BF16) store(static_cast<__nv_bfloat16*>(range.weight), masters);
    if (range.weight_type == DRAWBAR_FP16) store(static_cast<__half*>(range.weight), masters);
  }

  int64_t first;
};

// One thread's part of one block's elements. Adjacent threads get adjacent elements, so that accesses coalesce.
struct Share {
  // Calls visit(Elements<pack>), and visit(Elements<1>) for a tail or for unaligned arrays.
  template <int pack, class Visit>
  DRAWBAR_HOST_DEVICE void for_each(const Visit& visit) const {
    const int64_t packed_end = is_aligned ? end - ((end - first) % pack) : first;
    for (int64_t i = first + (int64_t{thread} * pack); i < packed_end; i += int64_t{block_threads} * pack)
      visit(Elements<pack>{i});
    for (int64_t i = packed_end + thread; i < end; i += block_threads) visit(Elements<1>{i});
  }

  DRAWBAR_HOST_DEVICE bool is_first_thread_of_range() const { return first == 0 && thread == 0; }

  int64_t first;
  int64_t end;
  int thread;
  bool is_aligned;
};

// Pass and Totals are the two kernels. Every thread calls `run`, which returns that thread's sums. One thread of each
// block then calls `finish` with the block's total.

// Applies Work to all ranges. Work has a `sum_count`, and `Sums<sum_count> operator()(const Range&, const Share&)
// const`.
template <class Work>
struct Pass {
  static constexpr int sum_count = Work::sum_count;

  DRAWBAR_HOST_DEVICE Sums<sum_count> run(int64_t block, int thread) const {
    const size_t index = table.range_of(block);
    const Range& range = table.ranges[index];
    const int64_t first = (block - table.first_block[index]) * block_elements;
    const int64_t end = range.count - first < block_elements ? range.count : first + block_elements;
    return work(range, Share{first, end, thread, range.is_aligned()});
  }

  DRAWBAR_HOST_DEVICE void finish(int64_t block, const Sums<sum_count>& total) const { block_sums[block] = total; }

  Table table;
  Sums<sum_count>* block_sums;
  Work work;
};

// Adds up the per-block sums of a Pass, with one block for each range. It uses no atomics, so the order is fixed.
template <int count>
struct Totals {
  static constexpr int sum_count = count;

  DRAWBAR_HOST_DEVICE Sums<count> run(int64_t block, int thread) const {
    const auto index = static_cast<size_t>(block);
    Sums<count> sums{};
    for (int64_t i = table.first_block[index] + thread; i < table.first_block[index + 1]; i += block_threads) {
      for (size_t k = 0; k < size_t{count}; ++k) sums[k] += block_sums[i][k];
    }
    return sums;
  }

  DRAWBAR_HOST_DEVICE void finish(int64_t block, const Sums<count>& total) const {
    for (size_t k = 0; k < size_t{count}; ++k) table.ranges[static_cast<size_t>(block)].sums[k] += total[k];
  }

  Table table;
  Sums<count>* block_sums;
};

}  // namespace drawbar::cuda
