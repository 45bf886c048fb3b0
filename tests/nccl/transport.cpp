#include "transport.hpp"

#include <dlfcn.h>

#include <drawbar/sdk/plugin.hpp>

namespace drawbar::test {
namespace {

const drawbar_communication& table() { return *static_cast<const drawbar_communication*>(nccl_plugin().functions); }

}  // namespace

const drawbar_plugin& nccl_plugin() {
  static void* const library = dlopen(PLUGIN_FILE, RTLD_NOW);
  if (library == nullptr) throw sdk::Error(dlerror());
  return *reinterpret_cast<decltype(&drawbar_plugin_entry)>(dlsym(library, "drawbar_plugin_entry"))();
}

Transport::Transport(double timeout_s, double checked_collectives) {
  const drawbar_value timeout{sizeof(drawbar_value), "timeout_s", 1, timeout_s, nullptr, nullptr, 0};
  const drawbar_value checked{
      sizeof(drawbar_value), "checked_collectives", 1, checked_collectives, nullptr, nullptr, 0};
  const std::array<const drawbar_value*, 3> options{&timeout, &checked, nullptr};
  const drawbar_setup setup{sizeof(drawbar_setup), nullptr, options.data()};
  sdk::check(nccl_plugin().create(&setup, &instance_));
}

void Transport::join(const drawbar_world& world) { sdk::check(table().join(instance_, &world, &world_)); }

drawbar_group* Transport::split(const std::vector<int32_t>& members, drawbar_group* parent) const {
  drawbar_group* group = nullptr;
  sdk::check(table().split(instance_, or_world(parent), members.data(), static_cast<int32_t>(members.size()), &group));
  return group;
}

drawbar_ticket Transport::start(const drawbar_collective& collective, drawbar_group* group) const {
  drawbar_ticket ticket = 0;
  sdk::check(table().start(instance_, or_world(group), &collective, &ticket));
  return ticket;
}

bool Transport::test(drawbar_ticket ticket, drawbar_group* group) const {
  int32_t done = 0;
  sdk::check(table().test(instance_, or_world(group), ticket, &done));
  return done != 0;
}

void Transport::wait(drawbar_ticket ticket, drawbar_group* group) const {
  sdk::check(table().wait(instance_, or_world(group), ticket));
}

Failure failure_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const sdk::Error& error) {
    return {error.code(), error.what()};
  }
  return {};
}

}  // namespace drawbar::test
