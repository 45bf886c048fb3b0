// The checks that only a lazy optimizer gets, on sparse gradients.
#include "conformance/check.hpp"
#include "conformance/optimizer_rig.hpp"

namespace drawbar::conformance {
namespace {

constexpr uint32_t sparse_steps = 12;

// One narrow table, and one whose rows are longer than any block or tile. The cuts fall between the rows of both.
Shapes tables() { return {{500, 7}, {9, 1043}}; }

// Says whether a row has a gradient in a step. In every fourth step no row has one.
bool is_used(uint32_t step, int64_t row) { return step % 4 != 3 && (row + step) % 3 != 0 && row != 5; }

Values sparse_result_of(const host::Choice& choice, const Arrangement& arrangement, bool (*uses)(uint32_t, int64_t)) {
  OptimizerRig rig(choice, tables(), arrangement);
  for (uint32_t step = 1; step <= sparse_steps; ++step) {
    const Values gradients = sample_values(tables(), step);
    uses == nullptr ? rig.load_gradients(gradients)
                    : rig.load_rows(gradients, [&](int64_t row) { return uses(step, row); });
    rig.step();
    rig.expect_guards_whole();
    rig.expect_weights_rounded();
  }
  return rig.masters();
}

void check_full_rows(const host::Choice& choice) {
  expect_close(sparse_result_of(choice, {}, [](uint32_t, int64_t) { return true; }),
               sparse_result_of(choice, {}, nullptr), 1e-6, "with a sparse gradient that has every row");
}

// Returns the weights and each per-element slot, with the rows that the step uses zeroed out.
std::vector<Values> absent_rows(const OptimizerRig& rig, const std::vector<drawbar_slot>& slots, uint32_t step) {
  std::vector<Values> all{rig.masters()};
  for (size_t slot = 0; slot < slots.size(); ++slot) {
    if (slots[slot].extent == DRAWBAR_PER_ELEMENT) all.push_back(rig.state(slot));
  }
  for (Values& values : all) {
    for (size_t table = 0; table < values.size(); ++table) {
      const int64_t width = tables()[table][1];
      for (int64_t element = 0; float& value : values[table]) value = is_used(step, element++ / width) ? 0 : value;
    }
  }
  return all;
}

void check_absent_rows(const host::Choice& choice) {
  const std::vector<drawbar_slot> slots = host::Optimizer(choice).slots();
  OptimizerRig rig(choice, tables());
  for (uint32_t step = 1; step <= sparse_steps; ++step) {
    const std::vector<Values> before = absent_rows(rig, slots, step);
    rig.load_rows(sample_values(tables(), step), [&](int64_t row) { return is_used(step, row); });
    rig.step();
    expect(absent_rows(rig, slots, step) == before,
           "in step " + std::to_string(step) + ", a row without a gradient changed its weights or state");
  }
}

void check_cut_rows(const host::Choice& choice) {
  Arrangement arrangement;
  arrangement.cuts = {1043, 2086};
  arrangement.placing = Placing::before_hole;
  arrangement.gradient_scale = 0x1p-4F;
  if (host::Optimizer(choice).takes(DRAWBAR_BF16)) arrangement.gradient_type = arrangement.weight_type = DRAWBAR_BF16;
  expect_close(sparse_result_of(choice, arrangement, is_used), sparse_result_of(choice, {}, is_used), 1e-6,
               "with the tables cut into slices");
}

}  // namespace

std::vector<Check> sparse_checks(const Subject& subject) {
  const auto on = [&](void (*check)(const host::Choice&)) {
    return [=] {
      check(subject.choice());
      return "";
    };
  };
  return {
      {"full_rows", "a sparse gradient with every row gives the dense result",
       "row i of the gradient belongs to row rows[i] of the slice; a row may be of any width", on(check_full_rows)},
      {"absent_rows", "rows without a gradient keep their weights and state",
       "touch only the rows in `rows`, of which there may be none", on(check_absent_rows)},
      {"cut_rows", "sparse results do not depend on the slices, the types or the scale",
       "count rows from the slice's first, and write each changed row's 16-bit weights", on(check_cut_rows)},
  };
}

}  // namespace drawbar::conformance
