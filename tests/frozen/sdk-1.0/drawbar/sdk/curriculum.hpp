// A curriculum class has:  int64_t difficulty(const drawbar_lesson&) const.
#pragma once

#include "../abi/curriculum.h"
#include "plugin.hpp"

namespace drawbar::sdk {

namespace detail {
template <class Plugin>
inline constexpr drawbar_curriculum curriculum_table{
    .struct_size = sizeof(drawbar_curriculum),
    .difficulty =
        [](void* instance, drawbar_lesson* lesson) {
          return guarded([&] { lesson->difficulty = self<const Plugin>(instance).difficulty(*lesson); });
        },
};
}  // namespace detail

template <class Plugin>
inline constexpr drawbar_plugin curriculum =
    detail::descriptor<Plugin>("curriculum", &detail::curriculum_table<Plugin>);

}  // namespace drawbar::sdk
