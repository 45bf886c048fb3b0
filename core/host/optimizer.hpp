// The C++ wrapper of an optimizer plugin.
#pragma once

#include <drawbar/abi/optimizer.h>

#include <span>

#include "host/instance.hpp"

namespace drawbar::host {

inline bool uses_slot(const drawbar_needs& needs, size_t slot) { return ((needs.unused_slots >> slot) & 1U) == 0; }

// The rows of a sparse gradient are listed in host memory, so a lazy optimizer works there.
inline bool updates_on_gpu(const Plugin& optimizer) {
  return optimizer.can(DRAWBAR_TAKES_CUDA) && !optimizer.can(DRAWBAR_OPTIMIZER_SPARSE) &&
         optimizer.table<drawbar_optimizer>().update_slices != nullptr;
}

// An optimizer plugin of either level, driven with slices. For a basic one it cuts the slices into tiles,
// converts the types and shares the tiles among the threads.
class Optimizer {
 public:
  using Slices = std::span<const drawbar_slice* const>;

  explicit Optimizer(Choice choice);

  const Choice& choice() const { return instance_.choice(); }
  const std::vector<drawbar_slot>& slots() const { return slots_; }
  size_t sum_count() const { return static_cast<size_t>(table_.sum_count); }
  const char* state_schema() const { return table_.state_schema; }
  bool is_basic() const { return table_.update_tile != nullptr; }
  bool is_lazy() const { return instance_.plugin().can(DRAWBAR_OPTIMIZER_SPARSE); }
  bool takes(drawbar_type type) const;
  drawbar_needs needs(const drawbar_parameter& parameter) const;

  // The three phases of a step; see abi/optimizer.h.
  void measure(const drawbar_step& step, Slices slices) const;
  void combine(const drawbar_step& step, const drawbar_parameter& parameter, const double* totals,
               float* const* state) const;
  void update(const drawbar_step& step, Slices slices) const;

 private:
  struct Tile {
    const drawbar_slice* slice;
    int64_t first;
    int64_t count;
    int64_t gradient_first;
  };
  using TileFunction = decltype(drawbar_optimizer::update_tile);

  std::vector<Tile> cut_into_tiles(Slices slices) const;
  void run_tile(TileFunction function, const drawbar_step& step, const Tile& tile, double* sums) const;

  Instance instance_;
  drawbar_optimizer table_;
  std::vector<drawbar_slot> slots_;
};

}  // namespace drawbar::host
