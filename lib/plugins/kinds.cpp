#include "plugins/kinds.hpp"

#include <drawbar/abi/curriculum.h>
#include <drawbar/abi/layer.h>
#include <drawbar/abi/optimizer.h>
#include <drawbar/abi/scheduler.h>
#include <drawbar/abi/sharding.h>

#include <array>
#include <set>

#include "drawbar/error.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::plugins {
namespace {

void expect(bool condition, const std::string& fix) {
  if (!condition) throw InputError("its function table is faulty; " + fix);
}

template <class... Function>
void expect_all(const char* names, Function... functions) {
  expect(((functions != nullptr) && ...), std::string("set struct_size and all of ") + names);
}

void check_slots(const std::vector<drawbar_slot>& slots) {
  constexpr std::array<drawbar_type, 8> types{
      0, DRAWBAR_FP32, DRAWBAR_FP64, DRAWBAR_BF16, DRAWBAR_FP16, DRAWBAR_UINT8, DRAWBAR_INT32, DRAWBAR_INT64};
  expect(slots.size() <= DRAWBAR_MAX_SLOTS, "declare at most DRAWBAR_MAX_SLOTS slots");
  std::set<std::string> names;
  for (const drawbar_slot& slot : slots) {
    expect(slot.name != nullptr && names.insert(slot.name).second, "give each slot a name of its own");
    const std::string give = "give the slot " + util::quote(slot.name);
    expect(slot.extent >= DRAWBAR_PER_ELEMENT && slot.extent <= DRAWBAR_PER_BLOCK, give + " a known extent");
    expect(std::ranges::count(types, slot.type) > 0, give + " one of the types of base.h");
  }
}

void check_optimizer(const drawbar_optimizer& table, bool takes_cuda) {
  const bool is_basic = table.update_tile != nullptr;
  expect(is_basic != (table.update_slices != nullptr), "set struct_size, and one of update_tile and update_slices");
  expect(table.state_schema != nullptr, "set state_schema, for example to \"mine/1\"");
  const bool measures = is_basic ? table.measure_tile != nullptr : table.measure_slices != nullptr;
  expect(table.sum_count >= 0 && table.sum_count <= DRAWBAR_MAX_SUMS &&
             (measures ? table.sum_count > 0 || table.describe_needs != nullptr : table.sum_count == 0),
         "give a sum_count of 1 to DRAWBAR_MAX_SUMS, or extra_sums, with a measure function of the update's level, or "
         "neither");
  expect(table.rounds >= 0 && table.rounds <= (measures ? DRAWBAR_MAX_ROUNDS : 1),
         "give rounds of 0 to DRAWBAR_MAX_ROUNDS, and more than 1 only with a measure function");
  expect(table.model_state_count >= 0 && table.model_state_count <= DRAWBAR_MAX_MODEL_STATE &&
             (table.model_state_count > 0) == (table.combine_model != nullptr),
         "give a model_state_count of 1 to DRAWBAR_MAX_MODEL_STATE with combine_model, or neither");
  expect(is_basic || !takes_cuda || (table.rounds <= 1 && table.evaluation_weights == nullptr),
         "rounds and evaluation_weights work in host memory, so leave out DRAWBAR_TAKES_CUDA");
  check_slots(host::read_list(table.slots));
}

}  // namespace

const std::vector<std::string>& plugin_kinds() {
  static const std::vector<std::string> kinds{"optimizer",     "scheduler", "precision", "sharding",
                                              "communication", "layer",     "curriculum"};
  return kinds;
}

void check_function_table(const host::Plugin& plugin) {
  if (plugin.kind() == "optimizer") {
    check_optimizer(plugin.table<drawbar_optimizer>(), plugin.can(DRAWBAR_TAKES_CUDA));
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
    expect(table.unit_enter != nullptr || !plugin.can(DRAWBAR_SHARDING_TAKES_FROZEN),
           "set unit_enter, or leave DRAWBAR_SHARDING_TAKES_FROZEN out");
  } else if (plugin.kind() == "layer") {
    const std::vector<drawbar_operation> operations = host::read_list(plugin.table<drawbar_layer>().operations);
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

}  // namespace drawbar::plugins
