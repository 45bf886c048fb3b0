// A precision class has:
//   void choose_types(drawbar_device, drawbar_types&) const
//   double loss_scale() const
//   bool should_skip(bool overflow)
//   std::array<double, N> save() const,  void load(const std::array<double, N>&)
#pragma once

#include <utility>

#include "../abi/precision.h"
#include "plugin.hpp"

namespace drawbar::sdk {

namespace detail {
template <class Plugin, class State = decltype(std::declval<Plugin>().save())>
inline constexpr drawbar_precision precision_table{
    .struct_size = sizeof(drawbar_precision),
    .choose_types =
        [](void* instance, drawbar_device device, drawbar_types* types) {
          return guarded([&] { self<Plugin>(instance).choose_types(device, *types); });
        },
    .loss_scale = [](void* instance) noexcept { return self<Plugin>(instance).loss_scale(); },
    .judge_step =
        [](void* instance, int32_t overflow, int32_t* skip) {
          return guarded([&] { *skip = self<Plugin>(instance).should_skip(overflow != 0) ? 1 : 0; });
        },
    .state_count = std::tuple_size_v<State>,
    .save = [](void* instance, double* state) noexcept { std::ranges::copy(self<Plugin>(instance).save(), state); },
    .load =
        [](void* instance, const double* state) {
          State saved{};
          std::copy_n(state, saved.size(), saved.begin());
          return guarded([&] { self<Plugin>(instance).load(saved); });
        },
};
}  // namespace detail

template <class Plugin>
inline constexpr drawbar_plugin precision = detail::descriptor<Plugin>("precision", &detail::precision_table<Plugin>);

}  // namespace drawbar::sdk
