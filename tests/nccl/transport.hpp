// Loads the built nccl plugin, and wraps its C function table for the tests.
#pragma once

#include <drawbar/abi/communication.h>

#include <functional>
#include <string>
#include <vector>

namespace drawbar::test {

const drawbar_plugin& nccl_plugin();

// An instance of the plugin. A failed call throws sdk::Error. A call without a group uses the world group.
class Transport {
 public:
  explicit Transport(double timeout_s = 600, double checked_collectives = 1000);
  explicit Transport(const drawbar_world& world, double timeout_s = 600) : Transport(timeout_s) { join(world); }
  Transport(Transport&&) = delete;
  ~Transport() { destroy_(instance_); }

  void join(const drawbar_world& world);
  drawbar_group* split(const std::vector<int32_t>& members, drawbar_group* parent = nullptr) const;
  drawbar_ticket start(const drawbar_collective& collective, drawbar_group* group = nullptr) const;
  bool test(drawbar_ticket ticket, drawbar_group* group = nullptr) const;
  void wait(drawbar_ticket ticket, drawbar_group* group = nullptr) const;
  void run(const drawbar_collective& collective, drawbar_group* group = nullptr) const {
    wait(start(collective, group), group);
  }
  void barrier(drawbar_group* group = nullptr) const { run(drawbar_describe(DRAWBAR_BARRIER, "all", {}, {}), group); }

 private:
  drawbar_group* or_world(drawbar_group* group) const { return group != nullptr ? group : world_; }

  void (*destroy_)(void*) = nccl_plugin().destroy;
  void* instance_ = nullptr;
  drawbar_group* world_ = nullptr;
};

struct Failure {
  int32_t code = DRAWBAR_SUCCESS;
  std::string message = "nothing failed";
};

Failure failure_of(const std::function<void()>& work);

}  // namespace drawbar::test
