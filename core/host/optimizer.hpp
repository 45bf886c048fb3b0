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

inline bool has_master(const drawbar_needs& needs, drawbar_type weight) {
  return weight != DRAWBAR_BF16 || needs.no_master == 0;
}

// The tile that a basic optimizer gets, with what the host's `scratch` and `fail` keep for it.
struct TileCall : drawbar_tile {
  mutable int32_t code = DRAWBAR_SUCCESS;
  mutable std::string message{};
  mutable std::vector<std::shared_ptr<void>> scratch{};
};

// An optimizer plugin of either level, driven with slices. For a basic one it cuts the slices into tiles,
// converts the types and shares the tiles among the threads.
class Optimizer {
 public:
  using Slices = std::span<const drawbar_slice* const>;

  // The conformance checks join several tiles into one, to see that their length changes nothing.
  explicit Optimizer(Choice choice, int64_t joined_tiles = 1);

  const Choice& choice() const { return instance_.choice(); }
  const std::vector<drawbar_slot>& slots() const { return slots_; }  // each with its type filled in
  const char* state_schema() const { return table_.state_schema; }
  int64_t sum_count() const { return table_.sum_count; }
  int64_t rounds() const { return std::max(table_.rounds, 1); }
  size_t model_state_count() const { return static_cast<size_t>(table_.model_state_count); }
  bool is_basic() const { return table_.update_tile != nullptr; }
  bool is_lazy() const { return instance_.plugin().can(DRAWBAR_OPTIMIZER_SPARSE); }
  bool measures() const { return is_basic() ? table_.measure_tile != nullptr : table_.measure_slices != nullptr; }
  bool has_evaluation_weights() const { return table_.evaluation_weights != nullptr; }
  bool takes(drawbar_type type) const;

  // Asks the plugin, and clamps the alignment to the parameter's size. Throws InputError for an impossible answer.
  drawbar_needs needs(const drawbar_parameter& parameter) const;

  // How many values a slot has for that many elements, which start at a block.
  int64_t value_count(size_t slot, const drawbar_needs& needs, int64_t elements) const;

  // These are the phases of a step; see abi/optimizer.h.
  void measure(const drawbar_step& step, Slices slices) const;
  void combine_model(const drawbar_step& step, const double* totals, double* state) const;
  void combine(const drawbar_step& step, const drawbar_parameter& parameter, const double* totals,
               float* const* state) const;
  void update(const drawbar_step& step, Slices slices) const;

  // Overwrites the masters and the weights with the optimizer's weights for evaluation.
  void write_evaluation_weights(const drawbar_step& step, Slices slices) const;

 private:
  struct Tile {
    const drawbar_slice* slice;
    int64_t first;
    int64_t count;
    int64_t gradient_first;
    int64_t first_block;
  };
  enum class Phase : uint8_t { measure, update, evaluation };

  std::vector<Tile> cut_into_tiles(Slices slices) const;
  void run_tile(Phase phase, const drawbar_step& step, const Tile& tile, double* sums) const;

  Instance instance_;
  drawbar_optimizer table_;
  std::vector<drawbar_slot> slots_;
  int64_t joined_tiles_;
};

}  // namespace drawbar::host
