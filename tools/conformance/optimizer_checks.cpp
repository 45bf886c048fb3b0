#include <chrono>
#include <cmath>
#include <future>

#include "config/choice.hpp"
#include "config/settings.hpp"
#include "conformance/engine_trial.hpp"
#include "conformance/optimizer_comparison.hpp"
#include "drawbar/world.hpp"
#include "host/precision.hpp"

namespace drawbar::conformance {
namespace {

// The matrix is thin, so that an optimizer that uses matmuls is still quick on it.
Shape huge_shape() { return {64, 65537}; }

std::vector<int64_t> awkward_cuts(const Workload& workload) {
  const bool is_large = count_of(workload.shapes[0]) > 1 << 16;
  return is_large ? std::vector<int64_t>{1, 1027, 65537, 4099} : std::vector<int64_t>{1, 7, 17, 129, 1031};
}

Values result_of(const host::Choice& choice, const Workload& workload = usual_workload()) {
  OptimizerRig rig(choice, workload.shapes);
  rig.advance(workload.steps);
  return rig.masters();
}

void expect_finite_run(const host::Choice& choice, const Workload& workload) {
  OptimizerRig rig(choice, workload.shapes);
  for (uint32_t step = 0; step < workload.steps; ++step) {
    rig.advance();
    rig.expect_finite();
  }
}

// Runs the parameters one at a time, so that a crash shows which one caused it.
void expect_finite_runs(const Subject& subject, const Workload& workload) {
  const host::Choice choice = subject.choice();
  for (const Workload& part : taken_apart(workload)) expect_finite_run(choice, part);
}

void compare(const Subject& subject, const Arrangement& arrangement, const std::string& when,
             const std::vector<Workload>& workloads = {usual_workload()}) {
  on_each(workloads, Comparison{subject.choice(bold_rate(subject)), arrangement, when});
}

// Takes only a few steps, since a learning rate of 1 may rightly diverge.
void take_first_steps(const host::Choice& choice) { expect_finite_run(choice, {usual_workload().shapes, 4}); }

std::string check_update(const Subject& subject) {
  const Workload workload = usual_workload();
  expect_finite_runs(subject, workload);
  expect(result_of(subject.choice()) != first_weights(workload.shapes),
         "no weight changed in " + std::to_string(workload.steps) + " steps");
  return "";
}

std::string check_shapes(const Subject& subject) {
  result_of(subject.choice(), {{}, 2});
  expect_finite_runs(subject, odd_workload());
  return "";
}

std::string check_long(const Subject& subject) {
  expect_finite_runs(subject, long_workload());
  return "";
}

std::string check_determinism(const Subject& subject) {
  const Values first = result_of(subject.choice());
  expect_close(result_of(subject.choice()), first, 0, "in a second run", usual_workload().shapes);
  on_each({odd_workload(), large_workload()},
          Comparison{.choice = subject.choice(), .when = "in a second run", .is_exact = true});
  return "";
}

// Checks that the update opposes the gradient. It steps from one state with a gradient and with its negative, and takes
// the difference of the two results, which cancels weight decay and momentum.
void expect_descent(const host::Choice& choice, const Workload& before) {
  const Values gradients = gradients_at(before.shapes, before.steps + 1);
  const auto weights_after = [&](float sign) {
    OptimizerRig rig(choice, before.shapes);
    rig.advance(before.steps);
    Values signed_gradients = gradients;
    for (std::vector<float>& values : signed_gradients)
      std::ranges::transform(values, values.begin(), [&](float value) { return sign * value; });
    rig.load_gradients(signed_gradients);
    rig.step();
    return rig.masters();
  };
  const Values with = weights_after(1);
  const Values against = weights_after(-1);
  for (size_t i = 0; i < gradients.size(); ++i) {
    double along = 0;
    for (size_t j = 0; j < gradients[i].size(); ++j) along += double{with[i][j] - against[i][j]} * gradients[i][j];
    const double lengths =
        distance({with[i]}, {against[i]}) * distance({gradients[i]}, {std::vector<float>(gradients[i].size())});
    expect(along / static_cast<double>(gradients[i].size()) <= lengths / 2,
           "in step " + std::to_string(before.steps + 1) + ", " + describe_parameter(before.shapes, i) +
               " moves up its gradient");
  }
}

std::string check_descent(const Subject& subject) {
  const host::Choice choice = subject.choice(bold_rate(subject));
  std::vector<Workload> workloads{
      {odd_workload().shapes, 0}, {usual_workload().shapes, 0}, {large_workload().shapes, 0}};
  for (const uint32_t steps : {300U, long_workload().steps}) workloads.push_back({long_workload().shapes, steps});
  on_each(workloads, [&](const Workload& workload) { expect_descent(choice, workload); });
  return "";
}

// If the result is right whenever the cuts are multiples of some length, the fault lies in blocks of that length.
void suggest_alignment(Comparison comparison, const Workload& workload) {
  const Shape& shape = workload.shapes[0];
  std::vector<int64_t> lengths;
  for (int64_t length = 2; length <= 1024; length *= 2) lengths.push_back(length);
  if (shape.size() > 1) lengths.insert(std::ranges::lower_bound(lengths, shape.back()), shape.back());
  for (const int64_t length : lengths) {
    if (2 * length > count_of(shape)) return;
    // The slice lengths are odd multiples of `length`, long enough that a large tensor has few slices.
    const int64_t blocks = (count_of(shape) / length / 64) | 1;
    comparison.arrangement.cuts = {length, length * blocks, length * (blocks + 2), 3 * length};
    comparison.arrangement.joined_tiles = 3;
    try {
      comparison(workload);
    } catch (const Error&) {
      continue;
    }
    return suggest_fix("the results agree if all cuts are multiples of " + std::to_string(length) +
                       ". If it works on rows or blocks of that length, set needs->alignment to it in describe_needs; "
                       "else count indices from `offset`, and handle the tail after the vector loop");
  }
}

void compare_cuts(const Subject& subject, const std::function<Arrangement(const Workload&)>& arrange,
                  const std::string& when) {
  const host::Choice choice = subject.choice(bold_rate(subject));
  on_each(all_workloads(), [&](const Workload& workload) {
    const Comparison comparison{choice, arrange(workload), when};
    try {
      comparison(workload);
    } catch (const Error&) {
      if (workload.shapes.size() == 1) suggest_alignment(comparison, workload);
      throw;
    }
  });
}

std::string check_slices(const Subject& subject) {
  const auto arrange = [](const Workload& workload) {
    const int64_t factor = count_of(workload.shapes[0]) > 1 << 16 ? 101 : 1;
    return Arrangement{.cuts = {64, 576 * factor, 192 * factor}};
  };
  compare_cuts(subject, arrange, "with the tensors cut into slices");
  if (host::Optimizer(subject.choice()).is_basic())
    compare(subject, {.joined_tiles = 3}, "with longer tiles", {odd_workload(), usual_workload()});
  return "";
}

std::string check_lengths(const Subject& subject) {
  const auto arrange = [](const Workload& workload) {
    return Arrangement{.cuts = awkward_cuts(workload), .placing = Placing::unaligned};
  };
  compare_cuts(subject, arrange, "in unaligned slices of odd lengths");
  return "";
}

std::string check_bounds(const Subject& subject) {
  const host::Choice choice = subject.choice();
  const auto run = [&](const Workload& workload, Arrangement arrangement, bool cuts) {
    for (const Workload& part : taken_apart(workload)) {
      if (cuts) arrangement.cuts = awkward_cuts(part);
      OptimizerRig rig(choice, part.shapes, arrangement);
      for (uint32_t step = 1; step <= part.steps; ++step) {
        rig.advance();
        if (step <= 4 || step % 20 == 0) rig.expect_guards_whole();
      }
      rig.expect_guards_whole();
    }
  };
  // The runs with guard bytes come first, since their report says more than a crash does.
  for (const Workload& workload : all_workloads())
    run(workload, {.placing = Placing::unaligned}, workload.steps < long_workload().steps);
  for (const drawbar_type type : {DRAWBAR_FP32, DRAWBAR_BF16, DRAWBAR_FP16}) {
    if (!host::Optimizer(choice).takes(type)) continue;
    for (const bool cuts : {false, true}) {
      for (const Shapes& shapes : {odd_workload().shapes, usual_workload().shapes})
        run({shapes, 3}, {.placing = Placing::before_hole, .gradient_type = type, .weight_type = type}, cuts);
    }
  }
  run({large_workload().shapes, 1}, {.placing = Placing::before_hole}, false);
  return "";
}

std::string check_threads(const Subject& subject) {
  const std::vector<Workload> workloads{{usual_workload().shapes, 20}, large_workload()};
  compare(subject, {.tasks = Tasks::backwards}, "with the tasks in reverse order", workloads);
  compare(subject, {.tasks = Tasks::on_threads}, "on four threads", workloads);
  return "";
}

std::string check_ranks(const Subject& subject) {
  Workload workload = usual_workload();
  workload.shapes.insert(workload.shapes.end(), {{}, {1, 17}, {7, 1}, {0, 3}});
  const Json bold = bold_rate(subject);
  Config config = subject.config(bold).set("zero_optimization", R"({"stage": 2, "reduce_bucket_size": 1000})");
  const Values start = first_weights(workload.shapes);
  EngineTrial trial(config.set("gradient_allreduce_op", "sum"), workload.shapes, start);
  // The engine never passes an empty tensor to an optimizer, so the reference leaves out the last shape.
  OptimizerRig alone(subject.choice(bold), {workload.shapes.begin(), workload.shapes.end() - 1});
  for (uint32_t step = 1; step <= workload.steps; ++step) {
    trial.feed(share_of(gradients_at(workload.shapes, step), workload.shapes, rank(), world_size()));
    alone.advance();
    const Values expected = alone.masters();
    expect_close(trial.weights(), expected, rounding_tolerance(distance(expected, start), step),
                 "under ZeRO-2: after step " + std::to_string(step), workload.shapes);
  }
  return "";
}

std::string check_state(const Subject& subject) {
  const host::Choice choice = subject.choice();
  on_each({odd_workload(), usual_workload(), large_workload()}, [&](const Workload& workload) {
    OptimizerRig unbroken(choice, workload.shapes);
    OptimizerRig resumed(choice, workload.shapes);
    // A prime, so that the save falls in the middle of any periodic work.
    const uint32_t saved_at = std::min(47U, workload.steps / 2);
    unbroken.advance(saved_at);
    resumed.resume_from(unbroken);
    for (uint32_t step = saved_at + 1; step <= workload.steps; ++step) {
      for (OptimizerRig* rig : {&unbroken, &resumed}) rig->advance();
      expect_close(resumed.masters(), unbroken.masters(), 0,
                   "in a new instance with the state of step " + std::to_string(saved_at) + ": after step " +
                       std::to_string(step),
                   workload.shapes);
    }
  });
  return "";
}

std::string check_types(const Subject& subject) {
  const host::Choice choice = subject.choice(bold_rate(subject));
  std::string names = "fp32";
  for (const drawbar_type type : {DRAWBAR_BF16, DRAWBAR_FP16}) {
    if (!host::Optimizer(choice).takes(type)) continue;
    names += ", " + host::type_name(type);
    for (const auto& [gradient, weight] :
         {std::pair<drawbar_type, drawbar_type>{type, type}, {DRAWBAR_FP32, type}, {type, DRAWBAR_FP32}}) {
      // The check `rounding` covers bf16 weights without a master.
      if (weight == DRAWBAR_BF16 && goes_without_master(choice)) continue;
      on_each(
          {odd_workload(), {usual_workload().shapes, 20}},
          Comparison{choice,
                     {.gradient_type = gradient, .weight_type = weight},
                     "with " + host::type_name(gradient) + " gradients and " + host::type_name(weight) + " weights"});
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
    OptimizerRig rig(choice, usual_workload().shapes);
    host::Option* option = host::find_option(rig.options(), name);
    if (option == nullptr || !option->is_set) continue;
    option->number /= 2;
    for (double& beta : option->numbers) beta = beta > 0 ? beta / 2 : 0.5;
    rig.advance(usual_workload().steps);
    expect(rig.masters() != unscheduled, std::string("a change of \"") + name + "\" after create has no effect");
    followed += (followed.empty() ? "" : ", ") + std::string(name);
  }
  return followed.empty() ? "it has neither lr nor betas" : followed;
}

// Returns the plugin with every numeric option halved, as far as it accepts that.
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
  const std::array workloads{usual_workload(), Workload{{{3000}, {32, 80}}, usual_workload().steps}};
  const std::array alone{result_of(choices[0], workloads[0]), result_of(choices[1], workloads[1])};
  OptimizerRig first(choices[0], workloads[0].shapes);
  OptimizerRig second(choices[1], workloads[1].shapes);
  for (uint32_t step = 1; step <= workloads[0].steps; ++step) {
    auto other = std::async(std::launch::async, [&] { second.advance(); });
    first.advance();
    other.get();
  }
  expect_close(first.masters(), alone[0], 0, "beside a second instance", workloads[0].shapes);
  expect_close(second.masters(), alone[1], 0, "beside a first instance", workloads[1].shapes);
  return "";
}

std::string check_against(const Subject& subject, const std::filesystem::path& other) {
  const host::Plugin plugin = Subject(other, Json::object()).plugin();
  const Json bold = bold_rate(subject);
  Json shared = config::to_json(subject.choice(bold)).at("params");
  for (const host::Option& option : subject.choice().options) {
    if (std::ranges::count(plugin.options(), option.name, &drawbar_option::name) == 0) shared.erase(option.name);
  }
  const Subject reference(other, shared, "--against");
  const auto compare_with = [&](Json changes, const std::string& when, const std::vector<Workload>& workloads) {
    const host::Choice expected = reference.choice(changes);
    changes.update(bold);
    on_each(workloads, Comparison{subject.choice(changes), {}, "against " + plugin.name() + when, expected});
  };
  std::vector<Workload> workloads = all_workloads();
  workloads.push_back({{huge_shape()}, 2});
  compare_with(Json::object(), "", workloads);
  // At its default, an eps or a weight decay is too small to show whether it is used correctly.
  for (const auto& [name, value] : shared.items()) {
    const Json raised{{name, 0.1}};
    const bool is_idle = name != "lr" && value.is_number() && value < 1e-3 && !subject.is_given(name);
    if (is_idle && subject.accepts(raised) && reference.accepts(raised))
      compare_with(raised, " with " + name + " = 0.1", {odd_workload(), usual_workload(), large_workload()});
  }
  return plugin.name();
}

std::string check_zeros(const Subject& subject) {
  on_each({usual_workload()}, [&](const Workload& workload) {
    Values zeros = first_weights(workload.shapes);
    for (std::vector<float>& values : zeros) std::ranges::fill(values, 0);
    for (const Values& weights : {first_weights(workload.shapes), zeros}) {
      OptimizerRig rig(subject.choice(), workload.shapes, {}, weights);
      rig.load_gradients(zeros);
      for (uint32_t step = 1; step <= workload.steps; ++step) {
        rig.step();
        rig.expect_finite();
      }
    }
  });
  return "";
}

std::string check_size(const Subject& subject) {
  expect_finite_runs(subject, large_workload());
  const drawbar_type type = host::Optimizer(subject.choice()).takes(DRAWBAR_BF16) ? DRAWBAR_BF16 : DRAWBAR_FP32;
  // The matrices are too long for an optimizer to decompose their larger side, which would take minutes.
  Shapes shapes(8, {32, 16384});
  shapes.push_back(huge_shape());
  const Values values = sample_values(shapes, 0);
  const auto elements = static_cast<double>((8 * count_of(shapes[0])) + count_of(huge_shape()));
  const auto cost_of = [&](const host::Choice& choice) {
    OptimizerRig rig(choice, shapes, {.gradient_type = type, .weight_type = type}, values);
    rig.load_gradients(values);
    std::chrono::duration<double> fastest = std::chrono::hours(1);
    for (int repeat = 0; repeat < 3; ++repeat) {
      const auto began = std::chrono::steady_clock::now();
      rig.step();
      fastest = std::min<std::chrono::duration<double>>(fastest, std::chrono::steady_clock::now() - began);
    }
    rig.expect_finite();
    return std::pair{show_number(std::ceil(elements / fastest.count() / 1e6)),
                     show_number(std::round(100 * static_cast<double>(rig.state_bytes()) / elements) / 100)};
  };
  const auto [speed, bytes] = cost_of(subject.choice());
  const auto [adam_speed, adam_bytes] =
      cost_of(config::resolve_group_optimizer(Config::parse("{}"), "fused_adam", "", "conform"));
  return speed + " million elements a second on one thread in " + host::type_name(type) + ", and " + bytes +
         " bytes of state an element with the master; fused_adam has " + adam_speed + " and " + adam_bytes;
}

// Compares the GPU with the CPU. Long slices span several thread blocks, and there are more short ones than one kernel
// launch takes.
std::string check_gpu(const Subject& subject) {
  const drawbar_device gpu = gpu_or_skip();
  const host::Choice choice = subject.choice(bold_rate(subject));
  const host::Optimizer optimizer(choice);
  const auto run = [&](const Arrangement& arrangement) {
    OptimizerRig rig(choice, {{301, 101}, {2048}, {1}}, arrangement);
    rig.advance(3);
    rig.expect_guards_whole();
    rig.expect_weights_rounded();
    Values all = rig.masters();
    for (size_t slot = 0; slot < optimizer.slots().size(); ++slot)
      std::ranges::copy(rig.state(slot), std::back_inserter(all));
    // A slot may hold bytes that are not valid floats.
    for (std::vector<float>& values : all)
      std::ranges::replace_if(values, [](float value) { return !std::isfinite(value); }, 0);
    rig.expect_finite();
    return all;
  };
  for (const drawbar_type type : {DRAWBAR_FP32, DRAWBAR_BF16, DRAWBAR_FP16}) {
    for (const Placing placing : {Placing::aligned, Placing::unaligned}) {
      if (!optimizer.takes(type)) continue;
      Arrangement arrangement{.placing = placing, .gradient_type = type, .weight_type = type, .gradient_scale = 0.25F};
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
  // If a gate fails, the later checks are skipped, since they would fail too and suggest the wrong fixes.
  const auto gate = [&](const char* name, const char* claim, const char* fix, std::string (*check)(const Subject&)) {
    return Check{name, claim, fix, on(check), {1}, true};
  };
  constexpr const char* use_sums =
      "a norm or mean over a tile or slice differs with the cut, and so does an index that leaves out its `offset`; "
      "add "
      "to `sums` in a measure function and use the totals, or ask for whole tensors in describe_needs. A count of "
      "calls, as in a static variable, differs too";
  return {
      gate("update", "it changes the weights, and keeps them finite",
           "check the update on a few numbers by hand. A tile or slice is only `count` elements of its parameter, "
           "unless describe_needs sets `whole`. gdb finds a crash after `set detach-on-fork off`",
           check_update),
      options_check(subject, take_first_steps),
      gate("zeros", "zero gradients and weights give finite results",
           "guard each division, by an eps or by a test for zero", check_zeros),
      gate("shapes", "it takes no slices, and tensors of odd shapes",
           "a parameter may have 0 to 4 dimensions or more, and any of them may be 1", check_shapes),
      gate("bounds", "it touches nothing outside its buffers",
           "stay below `count`, also in a vector loop's tail, and within each slot's own size and type; leave the "
           "gradient "
           "as it is, and in measure the weights too",
           check_bounds),
      gate("large", "8 million elements stay finite",
           "check for sums and indices that overflow; if it is only slow, raise --timeout", check_size),
      gate("long", "1100 steps stay finite", "check for counters and powers that overflow or reach zero", check_long),
      gate("determinism", "a second run gives the same bits",
           "keep no static variables and read no clock, address or unseeded random number; count steps with "
           "step->number",
           check_determinism),
      {"descent", "the weights move down their gradient", "subtract the update, on every path through the code",
       on(check_descent)},
      gate("slices", "the result does not depend on how tensors are cut", use_sums, check_slices),
      gate("lengths", "nor on tiny, odd and unaligned slices",
           "handle the tail after a vector loop, and assume no alignment", check_lengths),
      {"threads", "the result does not depend on the threads",
       "tiles and tasks run at once and in any order; let each write only its own range", on(check_threads)},
      {"ranks",
       "3 ranks under ZeRO-2 give the one-process result",
       "a rank sees only its own slices, so pass what one phase has measured to the next in sums and slots, not in the "
       "instance",
       on(check_ranks),
       {3}},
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
  };
}

Check against_check(const Subject& subject, const std::filesystem::path& other) {
  if (other.is_absolute() && !other.filename().string().starts_with("optimizer_"))
    throw InputError("--against: " + other.string() + " is not named like an optimizer plugin");
  return {"against", "it gives the other plugin's weights",
          "compare the two formulas; options of the same name get the same value, and --params pins one",
          [=] { return check_against(subject, other); }};
}

}  // namespace drawbar::conformance
