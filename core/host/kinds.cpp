#include "host/kinds.hpp"

#include <drawbar/abi/curriculum.h>
#include <drawbar/abi/layer.h>
#include <drawbar/abi/optimizer.h>
#include <drawbar/abi/scheduler.h>
#include <drawbar/abi/sharding.h>

#include <set>

#include "drawbar/error.hpp"

namespace drawbar::host {
namespace {

void expect(bool condition, const std::string& fix) {
  if (!condition) throw InputError("its function table is faulty; " + fix);
}

template <class... Function>
void expect_all(const char* names, Function... functions) {
  expect(((functions != nullptr) && ...), std::string("set struct_size and all of ") + names);
}

void check_optimizer(const drawbar_optimizer& table) {
  const bool is_basic = table.update_tile != nullptr;
  expect(is_basic != (table.update_slices != nullptr), "set struct_size, and one of update_tile and update_slices");
  expect(table.state_schema != nullptr, "set state_schema, for example to \"mine/1\"");
  const bool measures = is_basic ? table.measure_tile != nullptr : table.measure_slices != nullptr;
  expect(table.sum_count >= 0 && table.sum_count <= DRAWBAR_MAX_SUMS && measures == (table.sum_count > 0),
         "give a sum_count of 1 to DRAWBAR_MAX_SUMS with a measure function of the update's level, or neither");
  std::set<std::string> names;
  for (const drawbar_slot& slot : read_list(table.slots)) {
    expect(slot.name != nullptr && names.insert(slot.name).second, "give each slot a name of its own");
    expect(slot.extent == DRAWBAR_PER_ELEMENT || slot.extent == DRAWBAR_PER_PARAMETER, "give each slot a known extent");
  }
  expect(names.size() <= DRAWBAR_MAX_SLOTS, "declare at most DRAWBAR_MAX_SLOTS slots");
}

}  // namespace

const std::vector<std::string>& plugin_kinds() {
  static const std::vector<std::string> kinds{"optimizer",     "scheduler", "precision", "sharding",
                                              "communication", "layer",     "curriculum"};
  return kinds;
}

void check_function_table(const Plugin& plugin) {
  if (plugin.kind() == "optimizer") {
    check_optimizer(plugin.table<drawbar_optimizer>());
  } else if (plugin.kind() == "scheduler") {
    expect_all("schedule", plugin.table<drawbar_scheduler>().schedule);
  } else if (plugin.kind() == "curriculum") {
    expect_all("difficulty", plugin.table<drawbar_curriculum>().difficulty);
  } else if (plugin.kind() == "precision") {
    const auto table = plugin.table<drawbar_precision>();
    expect_all("choose_types, loss_scale, judge_step, save and load", table.choose_types, table.loss_scale,
               table.judge_step, table.save, table.load);
    expect(table.state_count >= 0, "give a state_count of 0 or more");
  } else if (plugin.kind() == "sharding") {
    const auto table = plugin.table<drawbar_sharding>();
    expect_all("plan, backward_begin, gradient_ready, backward_end and publish", table.plan, table.backward_begin,
               table.gradient_ready, table.backward_end, table.publish);
    expect((table.unit_enter == nullptr) == (table.unit_exit == nullptr),
           "set both unit_enter and unit_exit, or neither");
  } else if (plugin.kind() == "layer") {
    const std::vector<drawbar_operation> operations = read_list(plugin.table<drawbar_layer>().operations);
    expect(!operations.empty(), "set struct_size, and list one operation at least");
    for (const drawbar_operation& operation : operations)
      expect_all("name, forward, backward and sample", operation.name, operation.forward, operation.backward,
                 operation.sample);
  } else {
    const auto table = plugin.table<drawbar_communication>();
    expect_all("join, split, start, test and wait", table.join, table.split, table.start, table.test, table.wait);
    expect((table.allocate == nullptr) == (table.release == nullptr), "set both allocate and release, or neither");
  }
}

}  // namespace drawbar::host
