// The checks of what only some optimizers use: state of the whole model, evaluation weights, and going without a
// master.
#include <cmath>

#include "conformance/engine_trial.hpp"
#include "conformance/optimizer_comparison.hpp"

namespace drawbar::conformance {
namespace {

std::string check_groups(const Subject& subject) {
  const Workload workload{usual_workload().shapes, 30};
  const Json bold = bold_rate(subject);
  const Values start = first_weights(workload.shapes);
  EngineTrial trial(subject.config(bold).set("optimizer.groups", R"([{"names": "*.bias"}, {"names": "*mlp*"}])"),
                    workload.shapes, start);
  OptimizerRig as_one(subject.choice(bold), workload.shapes);
  for (uint32_t step = 1; step <= workload.steps; ++step) {
    trial.feed(gradients_at(workload.shapes, step));
    as_one.advance();
    const Values expected = as_one.masters();
    expect_close(trial.weights(), expected, rounding_tolerance(distance(expected, start), step),
                 "in three groups: after step " + std::to_string(step), workload.shapes);
  }
  return "";
}

std::string check_evaluation(const Subject& subject) {
  const host::Choice choice = subject.choice(bold_rate(subject));
  if (!host::Optimizer(choice).has_evaluation_weights()) return "they are the training weights";
  on_each({odd_workload(), usual_workload(), large_workload()}, [&](const Workload& workload) {
    const int64_t longest = workload.steps == large_workload().steps ? 65537 : 1031;
    OptimizerRig whole(choice, workload.shapes);
    OptimizerRig cut(choice, workload.shapes, {.cuts = {1, 7, 129, longest}, .placing = Placing::unaligned});
    for (uint32_t step = 1; step <= workload.steps; ++step) {
      for (OptimizerRig* rig : {&whole, &cut}) rig->advance();
      const Values expected = whole.evaluation_weights();
      expect_close(cut.evaluation_weights(), expected,
                   rounding_tolerance(distance(expected, first_weights(workload.shapes)), step),
                   "in slices, for evaluation: after step " + std::to_string(step), workload.shapes);
    }
  });
  return "";
}

// Lowers the learning rate until the steps are far below the spacing of bf16, where rounding to nearest loses them.
host::Choice with_faint_steps(const Subject& subject) {
  host::Choice choice = subject.choice(bold_rate(subject));
  for (int lowerings = 0; lowerings < 12 && travel_of(choice) > 0.01; ++lowerings) {
    const host::Option* rate = host::find_option(choice.options, "lr");
    if (rate == nullptr || !subject.accepts({{"lr", rate->number / 2}})) break;
    choice = subject.choice({{"lr", rate->number / 2}});
  }
  return choice;
}

std::string check_rounding(const Subject& subject) {
  if (!goes_without_master(subject.choice())) return "it keeps masters";
  const host::Choice choice = with_faint_steps(subject);
  const Workload workload = usual_workload();
  OptimizerRig exact(choice, workload.shapes);
  OptimizerRig rounded(choice, workload.shapes, {.weight_type = DRAWBAR_BF16});
  OptimizerRig cut(choice, workload.shapes, {.cuts = {1, 7, 129, 1031}, .weight_type = DRAWBAR_BF16});
  for (uint32_t step = 1; step <= workload.steps; ++step) {
    for (OptimizerRig* rig : {&exact, &rounded, &cut}) rig->advance();
    // Sums that differ in their last digits may tip a few roundings.
    expect_close(cut.masters(), rounded.masters(), 1e-6,
                 "in slices, without a master: after step " + std::to_string(step), workload.shapes, step);
  }
  const Values start = first_weights(workload.shapes);
  const Values wanted = exact.masters();
  const Values actual = rounded.masters();
  double along = 0;
  double inwards = 0;
  double count = 0;
  for (size_t i = 0; i < start.size(); ++i) {
    for (size_t j = 0; j < start[i].size(); ++j, ++count) {
      along += double{actual[i][j] - start[i][j]} * double{wanted[i][j] - start[i][j]};
      inwards += std::abs(wanted[i][j]) - std::abs(actual[i][j]);
    }
  }
  const double share = along / count / std::pow(distance(wanted, start), 2);
  expect(std::abs(share - 1) < 0.1, "in " + std::to_string(workload.steps) + " small steps, bf16 weights go " +
                                        show_number(std::round(100 * share)) + "% of the way that fp32 ones go");
  expect(std::abs(inwards / count) <= distance(actual, wanted) / 4,
         "in bf16, the weights drift towards or away from zero");
  return "";
}

}  // namespace

std::vector<Check> optimizer_extension_checks(const Subject& subject) {
  return {
      {"groups", "parameter groups with equal options give the result of one",
       "each group has an instance of its own, so keep what holds for the whole model in `model_state`, and total it "
       "in "
       "combine_model",
       [=] { return check_groups(subject); }},
      {"evaluation", "the evaluation weights are finite, do not depend on the cuts, and leave the state alone",
       "write only the tile's weights, each from its own state", [=] { return check_evaluation(subject); }},
      {"rounding", "without a master, small steps add up, and the cuts do not matter",
       "round with drawbar_round_stochastically, and index the random bits by `offset` plus the place in the slice",
       [=] { return check_rounding(subject); }},
  };
}

}  // namespace drawbar::conformance
