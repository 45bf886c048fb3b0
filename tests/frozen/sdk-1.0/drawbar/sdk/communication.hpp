// A communication class names its own group type `Group`, and has:
//   Group& join(const drawbar_world&)
//   Group& split(Group&, std::span<const int32_t> members)
//   drawbar_ticket start(Group&, const drawbar_collective&)
//   bool test(Group&, drawbar_ticket),  void wait(Group&, drawbar_ticket)
//   optionally  void* allocate(const drawbar_buffer&),  void release(void*)
#pragma once

#include "../abi/communication.h"
#include "plugin.hpp"

namespace drawbar::sdk {

namespace detail {
template <class Plugin>
Plugin::Group& own_group(drawbar_group* group) {
  return *reinterpret_cast<Plugin::Group*>(group);
}

template <class Plugin>
inline constexpr drawbar_communication communication_table = [] {
  auto table = sized<drawbar_communication>();
  table.join = [](void* instance, const drawbar_world* world, drawbar_group** group) {
    return guarded([&] { *group = reinterpret_cast<drawbar_group*>(&self<Plugin>(instance).join(*world)); });
  };
  table.split = [](void* instance, drawbar_group* parent, const int32_t* members, int32_t count,
                   drawbar_group** group) {
    return guarded([&] {
      auto& made = self<Plugin>(instance).split(own_group<Plugin>(parent), {members, static_cast<size_t>(count)});
      *group = reinterpret_cast<drawbar_group*>(&made);
    });
  };
  table.start = [](void* instance, drawbar_group* group, const drawbar_collective* collective, drawbar_ticket* ticket) {
    return guarded([&] { *ticket = self<Plugin>(instance).start(own_group<Plugin>(group), *collective); });
  };
  table.test = [](void* instance, drawbar_group* group, drawbar_ticket ticket, int32_t* done) {
    return guarded([&] { *done = self<Plugin>(instance).test(own_group<Plugin>(group), ticket) ? 1 : 0; });
  };
  table.wait = [](void* instance, drawbar_group* group, drawbar_ticket ticket) {
    return guarded([&] { self<Plugin>(instance).wait(own_group<Plugin>(group), ticket); });
  };
  if constexpr (requires { &Plugin::allocate; }) {
    table.allocate = [](void* instance, drawbar_buffer* buffer) {
      return guarded([&] { buffer->data = self<Plugin>(instance).allocate(*buffer); });
    };
    table.release = [](void* instance, void* data) noexcept { self<Plugin>(instance).release(data); };
  }
  return table;
}();
}  // namespace detail

template <class Plugin>
inline constexpr drawbar_plugin communication =
    detail::descriptor<Plugin>("communication", &detail::communication_table<Plugin>);

}  // namespace drawbar::sdk
