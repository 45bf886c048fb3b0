// An optimizer class has:
//   static constexpr const char* state_schema;   static constexpr std::array slots;
//   void update(const Step&, const drawbar_tile&) const      if it is basic, or
//   void update(const Step&, Slices)                         if it is fused
// and optionally:
//   static constexpr int32_t sum_count,  with a `measure` of the same form as `update`
//   void combine(const Step&, const drawbar_parameter&, const double* totals, float* const* state) const
//   void describe_needs(const drawbar_parameter&, drawbar_needs&) const
//   static constexpr int32_t rounds
//   static constexpr int32_t model_state_count,  with
//     void combine_model(const Step&, const double* totals, double* state) const
//   void evaluation_weights(const Step&, const drawbar_tile&) const
// Members may be static. Only `update`, `measure` and `evaluation_weights` may throw.
#pragma once

#include "../abi/optimizer.h"
#include "plugin.hpp"

namespace drawbar::sdk {

using Slices = std::span<const drawbar_slice* const>;

struct Step {
  explicit Step(const drawbar_step* step)
      : host(step->host),
        number(step->number),
        options(step->options),
        gradient_scale(step->gradient_scale),
        device(step->device),
        stream(step->stream),
        round(step->round),
        model_state(step->model_state) {}

  const drawbar_host* host;
  int64_t number;
  Options options;
  float gradient_scale;
  drawbar_device device;
  void* stream;
  int64_t round;
  const double* model_state;
};

constexpr drawbar_slot per_element(const char* name, drawbar_type type = DRAWBAR_FP32) {
  return {sizeof(drawbar_slot), name, DRAWBAR_PER_ELEMENT, 0, type};
}
constexpr drawbar_slot per_parameter(const char* name, drawbar_type type = DRAWBAR_FP32) {
  return {sizeof(drawbar_slot), name, DRAWBAR_PER_PARAMETER, 0, type};
}
constexpr drawbar_slot per_block(const char* name, drawbar_type type = DRAWBAR_FP32) {
  return {sizeof(drawbar_slot), name, DRAWBAR_PER_BLOCK, 0, type};
}

// Casts a slot's pointer to its declared type, for slots that are not fp32.
template <class Value>
Value* values_of(float* const* state, size_t slot) {
  return reinterpret_cast<Value*>(state[slot]);
}

// Returns zeroed values that last until the tile's function returns.
template <class Value>
std::span<Value> scratch(const Step& step, const drawbar_tile& tile, size_t count) {
  void* memory = step.host->scratch(&tile, static_cast<int64_t>(count * sizeof(Value)));
  if (memory == nullptr) throw Error("there is no scratch memory");
  return {static_cast<Value*>(memory), count};
}

namespace detail {

template <class Work>
void fail_tile_if_thrown(const drawbar_step* step, const drawbar_tile* tile, const Work& work) noexcept {
  if (const drawbar_status status = guarded(work); status.code != DRAWBAR_SUCCESS) step->host->fail(tile, status);
}

// NOLINTBEGIN(bugprone-exception-escape): where the ABI has no status, an exception ends the process

template <class Plugin>
inline constexpr drawbar_optimizer optimizer_table = [] {
  constexpr bool fused = requires(Plugin plugin, Step step) { plugin.update(step, Slices()); };
  constexpr bool measures = requires { Plugin::sum_count; };
  auto table = sized<drawbar_optimizer>();
  table.state_schema = Plugin::state_schema;
  table.slots = null_terminated_pointers<Plugin::slots>.data();
  if constexpr (measures) table.sum_count = Plugin::sum_count;
  if constexpr (fused) {
    table.update_slices = [](void* instance, const drawbar_step* step, const drawbar_slice* const* slices,
                             int64_t count) {
      return guarded([&] { self<Plugin>(instance).update(Step(step), Slices(slices, slices + count)); });
    };
  } else {
    table.update_tile = [](void* instance, const drawbar_step* step, const drawbar_tile* tile) noexcept {
      fail_tile_if_thrown(step, tile, [&] { self<const Plugin>(instance).update(Step(step), *tile); });
    };
  }
  if constexpr (measures && fused) {
    table.measure_slices = [](void* instance, const drawbar_step* step, const drawbar_slice* const* slices,
                              int64_t count) {
      return guarded([&] { self<Plugin>(instance).measure(Step(step), Slices(slices, slices + count)); });
    };
  } else if constexpr (measures) {
    table.measure_tile = [](void* instance, const drawbar_step* step, const drawbar_tile* tile) noexcept {
      fail_tile_if_thrown(step, tile, [&] { self<const Plugin>(instance).measure(Step(step), *tile); });
    };
  }
  if constexpr (requires { &Plugin::combine; }) {
    table.combine = [](void* instance, const drawbar_step* step, const drawbar_parameter* parameter,
                       const double* totals, float* const* state) noexcept {
      self<const Plugin>(instance).combine(Step(step), *parameter, totals, state);
    };
  }
  if constexpr (requires { &Plugin::describe_needs; }) {
    table.describe_needs = [](void* instance, const drawbar_parameter* parameter, drawbar_needs* needs) noexcept {
      self<const Plugin>(instance).describe_needs(*parameter, *needs);
    };
  }
  if constexpr (requires { Plugin::rounds; }) table.rounds = Plugin::rounds;
  if constexpr (requires { Plugin::model_state_count; }) {
    table.model_state_count = Plugin::model_state_count;
    table.combine_model = [](void* instance, const drawbar_step* step, const double* totals, double* state) noexcept {
      self<const Plugin>(instance).combine_model(Step(step), totals, state);
    };
  }
  if constexpr (requires { &Plugin::evaluation_weights; }) {
    table.evaluation_weights = [](void* instance, const drawbar_step* step, const drawbar_tile* tile) noexcept {
      fail_tile_if_thrown(step, tile, [&] { self<const Plugin>(instance).evaluation_weights(Step(step), *tile); });
    };
  }
  return table;
}();
// NOLINTEND(bugprone-exception-escape)
}  // namespace detail

template <class Plugin>
inline constexpr drawbar_plugin optimizer = detail::descriptor<Plugin>("optimizer", &detail::optimizer_table<Plugin>);

}  // namespace drawbar::sdk
