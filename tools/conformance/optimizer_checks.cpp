#include <chrono>
#include <cmath>
#include <future>

#include "config/choice.hpp"
#include "conformance/check.hpp"
#include "conformance/engine_trial.hpp"
#include "host/precision.hpp"

namespace drawbar::conformance {
namespace {

// Enough for work that an optimizer does only every so many steps.
constexpr uint32_t dense_steps = 120;

Values first_weights(const Arrangement& arrangement) { return sample_values(arrangement.shapes, 0); }

void advance(OptimizerRig& rig, const Arrangement& arrangement, uint32_t first_step = 1,
             uint32_t last_step = dense_steps) {
  for (uint32_t step = first_step; step <= last_step; ++step) {
    rig.load_gradients(sample_values(arrangement.shapes, step));
    rig.step();
  }
}

// The weights after all steps, once `inspect` has seen the rig.
Values result_of(const host::Choice& choice, const Arrangement& arrangement = {},
                 void (OptimizerRig::*inspect)() const = nullptr) {
  OptimizerRig rig(choice, arrangement, first_weights(arrangement));
  advance(rig, arrangement);
  if (inspect != nullptr) (rig.*inspect)();
  return rig.masters();
}

// The root mean square of how far the weights have come.
double travel_of(const Values& weights, const Arrangement& arrangement) {
  const Values start = first_weights(arrangement);
  double squares = 0;
  double count = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    for (size_t j = 0; j < weights[i].size(); ++j, ++count) squares += std::pow(weights[i][j] - start[i][j], 2);
  }
  return std::sqrt(squares / count);
}

// Options with a rate that is high enough for a wrong update to stand out from the rounding of the weights.
Json bold_rate(const Subject& subject) {
  constexpr double wanted_travel = 0.01;
  Json changes = Json::object();
  host::Choice choice = subject.choice();
  for (int raise = 0; raise < 12 && travel_of(result_of(choice), {}) < wanted_travel; ++raise) {
    const host::Option* rate = host::find_option(choice.options, "lr");
    if (rate == nullptr || !subject.accepts({{"lr", 4 * rate->number}})) break;
    changes["lr"] = 4 * rate->number;
    choice = subject.choice(changes);
  }
  return changes;
}

// Another order of sums, or a fused multiply-add in only some lanes, may move the last digits of each update.
void expect_same_but_for_rounding(const Values& actual, const Values& expected, const Arrangement& arrangement,
                                  const std::string& when) {
  expect_close(actual, expected, 1e-6 + (1e-4 * travel_of(expected, arrangement)), when);
}

void compare(const Subject& subject, const Arrangement& arrangement, const std::string& when,
             void (OptimizerRig::*inspect)() const = nullptr) {
  const host::Choice choice = subject.choice(bold_rate(subject));
  expect_same_but_for_rounding(result_of(choice, arrangement, inspect),
                               result_of(choice, {.shapes = arrangement.shapes}), arrangement, when);
}

// Only a few, since a rate of 1 may rightly diverge.
void take_first_steps(const host::Choice& choice) {
  OptimizerRig rig(choice, {}, first_weights({}));
  advance(rig, {}, 1, 4);
  rig.expect_finite();
}

std::string check_update(const Subject& subject) {
  const Values after = result_of(subject.choice(), {}, &OptimizerRig::expect_finite);
  expect(after != first_weights({}), "no weight changed in " + std::to_string(dense_steps) + " steps");
  return "";
}

std::string check_determinism(const Subject& subject) {
  const Values first = result_of(subject.choice());
  expect_close(result_of(subject.choice()), first, 0, "in a second run");
  return "";
}

std::string check_slices(const Subject& subject) {
  compare(subject, {.cuts = {64, 576, 192}}, "with the tensors cut into slices");
  return "";
}

std::string check_lengths(const Subject& subject) {
  result_of(subject.choice(), {.shapes = {}});
  result_of(subject.choice(), {.shapes = {{}, {1}, {1, 1}, {7, 1}, {1, 17}, {3, 2, 5}}}, &OptimizerRig::expect_finite);
  compare(subject, {.cuts = {1, 7, 17, 129}, .placing = Placing::unaligned}, "in unaligned slices of 1, 7, 17 and 129");
  return "";
}

std::string check_bounds(const Subject& subject) {
  const host::Optimizer optimizer(subject.choice());
  for (const Placing placing : {Placing::unaligned, Placing::before_hole}) {
    for (const drawbar_type type : {DRAWBAR_FP32, DRAWBAR_BF16, DRAWBAR_FP16}) {
      if (!optimizer.takes(type)) continue;
      const Arrangement arrangement{.shapes = {{13, 11}, {1500}},
                                    .cuts = {1, 7, 17, 129, 1024},
                                    .placing = placing,
                                    .gradient_type = type,
                                    .weight_type = type};
      result_of(subject.choice(), arrangement, &OptimizerRig::expect_guards_whole);
    }
  }
  return "";
}

std::string check_threads(const Subject& subject) {
  const std::vector<std::vector<int64_t>> shapes{{48, 64}, {70'000}};
  compare(subject, {.shapes = shapes, .tasks = Tasks::backwards}, "with the tasks in reverse order");
  compare(subject, {.shapes = shapes, .tasks = Tasks::on_threads}, "on four threads");
  return "";
}

// Each rank gets a share of the gradient, plus a pattern that cancels exactly in the sum.
std::string check_ranks(const Subject& subject) {
  const Arrangement arrangement;
  const Json bold = bold_rate(subject);
  Config config = subject.config(bold).set("zero_optimization", R"({"stage": 2, "reduce_bucket_size": 1000})");
  EngineTrial trial(config.set("gradient_allreduce_op", "sum"), arrangement.shapes, first_weights(arrangement));
  const Values pattern = sample_values(arrangement.shapes, dense_steps + 1);
  const int rank = trial.engine().rank();
  for (uint32_t step = 1; step <= dense_steps; ++step) {
    Values gradients = sample_values(arrangement.shapes, step);
    for (size_t i = 0; i < gradients.size(); ++i) {
      std::ranges::transform(gradients[i], pattern[i], gradients[i].begin(), [&](float sum, float spread) {
        return (sum * (rank == 0 ? 0.5F : 0.25F)) + (static_cast<float>(rank - 1) * spread);
      });
    }
    trial.feed(gradients);
  }
  expect_same_but_for_rounding(trial.weights(), result_of(subject.choice(bold)), arrangement, "under ZeRO-2");
  return "";
}

std::string check_state(const Subject& subject) {
  const Arrangement arrangement;
  OptimizerRig unbroken(subject.choice(), arrangement, first_weights(arrangement));
  OptimizerRig resumed(subject.choice(), arrangement, first_weights(arrangement));
  constexpr uint32_t saved_at = 47;  // a prime, so within any period
  advance(unbroken, arrangement, 1, saved_at);
  resumed.resume_from(unbroken);
  for (OptimizerRig* rig : {&unbroken, &resumed}) advance(*rig, arrangement, saved_at + 1);
  expect_close(resumed.masters(), unbroken.masters(), 0, "in a new instance with the saved slots");
  return "";
}

std::string check_types(const Subject& subject) {
  std::string names = "fp32";
  for (const drawbar_type type : {DRAWBAR_BF16, DRAWBAR_FP16}) {
    if (!host::Optimizer(subject.choice()).takes(type)) continue;
    names += ", " + host::type_name(type);
    for (const auto& [gradient, weight] :
         {std::pair<drawbar_type, drawbar_type>{type, type}, {DRAWBAR_FP32, type}, {type, DRAWBAR_FP32}}) {
      compare(subject, {.gradient_type = gradient, .weight_type = weight},
              "with " + host::type_name(gradient) + " gradients and " + host::type_name(weight) + " weights",
              &OptimizerRig::expect_weights_rounded);
    }
  }
  return names;
}

std::string check_scale(const Subject& subject) {
  compare(subject, {.gradient_scale = 0x1p-30F}, "with gradients that are stored scaled up");
  compare(subject, {.gradient_scale = 0x1p30F}, "with gradients that are stored scaled down");
  return "";
}

std::string check_schedule(const Subject& subject) {
  const host::Choice choice = subject.choice();
  const Values unscheduled = result_of(choice);
  std::string followed;
  for (const char* name : {"lr", "betas"}) {
    OptimizerRig rig(choice, {}, first_weights({}));
    host::Option* option = host::find_option(rig.options(), name);
    if (option == nullptr || !option->is_set) continue;
    option->number /= 2;
    for (double& beta : option->numbers) beta = beta > 0 ? beta / 2 : 0.5;
    advance(rig, {});
    expect(rig.masters() != unscheduled, std::string("a change of \"") + name + "\" after create has no effect");
    followed += (followed.empty() ? "" : ", ") + std::string(name);
  }
  return followed.empty() ? "it has neither lr nor betas" : followed;
}

// Every number that can be halved is.
host::Choice with_other_options(const Subject& subject) {
  Json changes = Json::object();
  const host::Choice usual = subject.choice();
  for (const host::Option& option : usual.options) {
    Json attempt = changes;
    attempt[option.name] =
        option.numbers.size() == 2 ? Json{option.numbers[0] / 2, option.numbers[1] / 2} : Json(option.number / 2);
    if (option.is_set && subject.accepts(attempt)) changes = attempt;
  }
  return subject.choice(changes);
}

std::string check_instances(const Subject& subject) {
  const std::array choices{subject.choice(), with_other_options(subject)};
  const std::array<Arrangement, 2> arrangements{Arrangement{}, Arrangement{.shapes = {{3000}, {32, 80}}}};
  const std::array alone{result_of(choices[0], arrangements[0]), result_of(choices[1], arrangements[1])};
  OptimizerRig first(choices[0], arrangements[0], first_weights(arrangements[0]));
  OptimizerRig second(choices[1], arrangements[1], first_weights(arrangements[1]));
  for (uint32_t step = 1; step <= dense_steps; ++step) {
    auto other = std::async(std::launch::async, [&] { advance(second, arrangements[1], step, step); });
    advance(first, arrangements[0], step, step);
    other.get();
  }
  expect_close(first.masters(), alone[0], 0, "beside a second instance");
  expect_close(second.masters(), alone[1], 0, "beside a first instance");
  return "";
}

std::string check_against(const Subject& subject, const std::filesystem::path& other) {
  const host::Plugin plugin = host::Plugin::load(other);
  const Json bold = bold_rate(subject);
  Json shared = config::to_json(subject.choice(bold)).at("params");
  for (const host::Option& option : subject.choice().options) {
    if (std::ranges::count(plugin.options(), option.name, &drawbar_option::name) == 0) shared.erase(option.name);
  }
  const Subject reference(other, shared, "--against");
  const auto compare_with = [&](Json changes, const std::string& when) {
    const Values expected = result_of(reference.choice(changes));
    changes.update(bold);
    expect_same_but_for_rounding(result_of(subject.choice(changes)), expected, {}, "against " + plugin.name() + when);
  };
  compare_with(Json::object(), "");
  // An eps or a decay at its default is too small to show whether it is used rightly.
  for (const auto& [name, value] : shared.items()) {
    const Json raised{{name, 0.1}};
    const bool is_idle = name != "lr" && value.is_number() && value < 1e-3 && !subject.is_given(name);
    if (is_idle && subject.accepts(raised) && reference.accepts(raised))
      compare_with(raised, " with " + name + " = 0.1");
  }
  return plugin.name();
}

std::string check_zeros(const Subject& subject) {
  Values zeros = first_weights({});
  for (std::vector<float>& values : zeros) std::ranges::fill(values, 0);
  for (const Values& weights : {first_weights({}), zeros}) {
    OptimizerRig rig(subject.choice(), {}, weights);
    rig.load_gradients(zeros);
    for (uint32_t step = 1; step <= dense_steps; ++step) rig.step();
    rig.expect_finite();
  }
  return "";
}

std::string check_size(const Subject& subject) {
  constexpr int64_t rows = 128;
  constexpr int64_t columns = 4096;
  constexpr size_t tensors = 16;
  const drawbar_type type = host::Optimizer(subject.choice()).takes(DRAWBAR_BF16) ? DRAWBAR_BF16 : DRAWBAR_FP32;
  const Arrangement arrangement{.shapes = std::vector<std::vector<int64_t>>(tensors, {rows, columns}),
                                .gradient_type = type,
                                .weight_type = type};
  OptimizerRig rig(subject.choice(), arrangement, first_weights(arrangement));
  advance(rig, arrangement, 1, 1);
  std::chrono::duration<double> fastest = std::chrono::hours(1);
  for (int repeat = 0; repeat < 3; ++repeat) {
    const auto began = std::chrono::steady_clock::now();
    rig.step();
    fastest = std::min<std::chrono::duration<double>>(fastest, std::chrono::steady_clock::now() - began);
  }
  rig.expect_finite();
  const double millions = static_cast<double>(rows * columns * tensors) / fastest.count() / 1e6;
  return show_number(std::ceil(millions)) + " million elements a second on one thread, in " + host::type_name(type);
}

// Long slices span several blocks of threads, and there are more short ones than one launch takes.
std::string check_gpu(const Subject& subject) {
  constexpr uint32_t few_steps = 3;
  const drawbar_device gpu = gpu_or_skip();
  const host::Choice choice = subject.choice(bold_rate(subject));
  const host::Optimizer optimizer(choice);
  const auto run = [&](const Arrangement& arrangement) {
    OptimizerRig rig(choice, arrangement, first_weights(arrangement));
    advance(rig, arrangement, 1, few_steps);
    rig.expect_guards_whole();
    rig.expect_weights_rounded();
    Values all = rig.masters();
    for (size_t slot = 0; slot < optimizer.slots().size(); ++slot)
      std::ranges::copy(rig.state(slot), std::back_inserter(all));
    return all;
  };
  for (const drawbar_type type : {DRAWBAR_FP32, DRAWBAR_BF16, DRAWBAR_FP16}) {
    for (const Placing placing : {Placing::aligned, Placing::unaligned}) {
      if (!optimizer.takes(type)) continue;
      Arrangement arrangement{.shapes = {{301, 101}, {2048}, {1}},
                              .placing = placing,
                              .gradient_type = type,
                              .weight_type = type,
                              .gradient_scale = 0.25F};
      if (type == DRAWBAR_BF16) arrangement.cuts = {1, 7, 64, 1027, 2, 3, 4, 5, 30};
      const Values expected = run(arrangement);
      arrangement.device = gpu;
      const Values actual = run(arrangement);
      expect_close(actual, expected, 1e-5, "on the GPU, in " + host::type_name(type));
      expect(run(arrangement) == actual, "a second run on the GPU gave other bits");
    }
  }
  return "";
}

}  // namespace

Check optimizer_gpu_check(const Subject& subject) {
  return {"gpu", "a GPU gives the CPU's weights and state, and the same bits twice",
          "use one formula for both, launch on step->stream, mind tails and alignment, and sum without atomics",
          [=] { return check_gpu(subject); }};
}

std::vector<Check> optimizer_checks(const Subject& subject) {
  const auto on = [&](std::string (*check)(const Subject&)) { return [=] { return check(subject); }; };
  constexpr const char* use_sums =
      "a norm or mean over a tile or slice differs with the cut; add to `sums` in a measure function and use "
      "the totals, or ask for whole tensors in describe_needs";
  return {
      {"update",
       "it changes the weights, and keeps them finite",
       "check the update on a few numbers by hand; a crash or hang shows in a debugger",
       on(check_update),
       {1},
       true},
      options_check(subject, take_first_steps),
      {"determinism", "a second run gives the same bits",
       "keep no static variables and read no clock, address or unseeded random number; count steps with step->number",
       on(check_determinism)},
      {"bounds", "it touches nothing outside its buffers",
       "stay below `count`, also in a vector loop's tail, and leave the gradient as it is", on(check_bounds)},
      {"slices", "the result does not depend on how tensors are cut", use_sums, on(check_slices)},
      {"lengths", "it takes no slices, and tiny, odd and unaligned ones",
       "handle the tail after a vector loop, and assume no alignment", on(check_lengths)},
      {"threads", "the result does not depend on the threads",
       "tiles and tasks run at once and in any order; let each write only its own range", on(check_threads)},
      {"ranks", "3 ranks under ZeRO-2 give the one-process result", use_sums, on(check_ranks), {3}},
      {"state", "a new instance goes on from saved slots",
       "keep everything that lasts from step to step in a declared slot", on(check_state)},
      {"types", "each declared type gives the fp32 result",
       "read each buffer by its own type and round the weight to nearest even, or drop that capability",
       on(check_types)},
      {"scale", "it applies the gradient scale", "multiply each gradient by step->gradient_scale before any other use",
       on(check_scale)},
      {"schedule", "it follows a scheduler",
       "read \"lr\" and \"betas\" from step->options at each step, not once in create", on(check_schedule)},
      {"instances", "two instances with different options run at once",
       "keep options and scratch space in the instance or on the stack, not in static variables", on(check_instances)},
      {"zeros", "zero gradients and weights give finite results",
       "guard each division, by an eps or by a test for zero", on(check_zeros)},
      {"large", "8 million elements stay finite",
       "check for sums and indices that overflow; if it is only slow, raise --timeout", on(check_size)},
  };
}

Check against_check(const Subject& subject, const std::filesystem::path& other) {
  if (!other.filename().string().starts_with("optimizer_"))
    throw InputError("--against: " + other.string() + " is not named like an optimizer plugin");
  return {"against", "it gives the other plugin's weights",
          "compare the two formulas; options of the same name get the same value, and --params pins one",
          [=] { return check_against(subject, other); }};
}

}  // namespace drawbar::conformance
