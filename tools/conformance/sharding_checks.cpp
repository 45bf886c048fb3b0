#include "config/choice.hpp"
#include "conformance/check.hpp"
#include "conformance/engine_trial.hpp"
#include "drawbar/world.hpp"

namespace drawbar::conformance {
namespace {

// With a learning rate of 1 and gradients summed over the ranks, every number in a run is exact, in bf16 too.
Config with_exact_sgd(const Subject& subject, const Json& options = Json::object()) {
  return subject.config(options)
      .set("optimizer", R"({"type": "sgd", "params": {"lr": 1}})")
      .set("gradient_allreduce_op", "sum");
}

struct Run {
  uint32_t accumulation = 1;
  bool has_unused = false;
  bool has_experts = false;
  bool has_units = false;
  const char* precision = "{}";
  std::vector<size_t> frozen{};
  bool has_subgroups = false;
};

// Returns gradients of -1, 0 or 1.
Values gradients_of(const std::vector<std::vector<int64_t>>& shapes, const Run& run, uint32_t micro_batch,
                    uint32_t rank) {
  Values gradients = sample_values(shapes, (micro_batch * 8) + rank + 1);
  for (size_t i = 0; i < gradients.size(); ++i) {
    for (float& value : gradients[i]) value = value > 0 ? 1 : std::floor(value);
    // One parameter is never used, and the others are used only in some micro-batches and on some ranks.
    if (run.has_unused && (i == 3 || (i + micro_batch + rank) % 3 == 0)) gradients[i].clear();
  }
  return gradients;
}

// Subtracts all ranks' gradients of one micro-batch from the weights.
void descend(Values& weights, const std::vector<std::vector<int64_t>>& shapes, const Run& run, uint32_t micro_batch) {
  for (uint32_t source = 0; std::cmp_less(source, world_size()); ++source) {
    const Values gradients = gradients_of(shapes, run, micro_batch, source);
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (std::ranges::count(run.frozen, i) > 0) continue;
      if (run.has_experts && i % 2 == 0 && std::cmp_not_equal(source % 2, rank() % 2)) continue;
      for (size_t j = 0; j < gradients[i].size(); ++j)
        weights[i][j] -= gradients[i][j] / static_cast<float>(run.accumulation);
    }
  }
}

void expect_one_process_result(const Subject& subject, const Run& run, const std::string& when) {
  const std::vector<std::vector<int64_t>> shapes{{37, 41}, {1}, {200'003}, {129}, {100'001}, {5, 7, 11}};
  Values expected = sample_values(shapes, 0);
  for (std::vector<float>& values : expected)
    std::ranges::transform(values, values.begin(), [](float x) { return std::round(x * 32); });
  const Json pairs{{"shard_size", 2}};
  const bool takes_pairs = run.has_subgroups && !subject.is_given("shard_size") && subject.accepts(pairs);
  Config config = with_exact_sgd(subject, takes_pairs ? pairs : Json::object())
                      .set("gradient_accumulation_steps", std::to_string(run.accumulation));
  EngineTrial trial(config.set("precision", run.precision), shapes, expected, run.has_experts, run.has_units,
                    run.frozen);

  for (uint32_t micro_batch = 0; micro_batch < 3 * run.accumulation; ++micro_batch) {
    trial.feed(gradients_of(shapes, run, micro_batch, static_cast<uint32_t>(rank())));
    descend(expected, shapes, run, micro_batch);
    if ((micro_batch + 1) % run.accumulation != 0) continue;
    expect_close(trial.weights(), expected, 0, when);
    if (!run.has_subgroups) continue;
    trial.negate_weights();
    for (std::vector<float>& values : expected) std::ranges::transform(values, values.begin(), std::negate());
    expect_close(trial.weights(), expected, 0, "after the program has changed the weights");
  }
}

}  // namespace

std::vector<Check> sharding_checks(const Subject& subject) {
  const auto coverage = [=] {
    for (const std::vector<std::vector<int64_t>>& shapes :
         {std::vector<std::vector<int64_t>>{{1}}, {{2}, {100'003}, {7, 9}}}) {
      const EngineTrial checked_by_the_engine(with_exact_sgd(subject), shapes, sample_values(shapes, 0));
    }
    return "";
  };
  const auto trains = [&](const std::string& when, std::vector<Run> runs) {
    return [=, runs = std::move(runs)] {
      for (const Run& run : runs) expect_one_process_result(subject, run, when);
      return "";
    };
  };
  const auto exercise = [=](const host::Choice& choice) {
    const Config config = with_exact_sgd(subject).set("sharding", config::to_json(choice).dump());
    EngineTrial trial(config, {{100}}, {std::vector<float>(100, 3)});
    trial.feed({std::vector<float>(100, 1)});
    expect_close(trial.weights(), {std::vector<float>(100, 2)}, 0, "after one step");
  };
  return {
      {"coverage",
       "each element is primary on exactly one rank",
       "claim every element as primary once, also when there are fewer elements than ranks",
       coverage,
       {1, 2, 3},
       true},
      {"result",
       "every rank ends with the one-process weights",
       "sum the gradients over all replicas, and send every changed weight in publish",
       trains("after plain steps", {{}}),
       {1, 2, 3}},
      options_check(subject, exercise),
      {"accumulation",
       "micro-batches add up",
       "overwrite a gradient in the first micro-batch, add in the others, and reduce each part once",
       trains("with two micro-batches", {{.accumulation = 2}}),
       {1, 3}},
      {"unused",
       "parameters may be unused on some ranks",
       "start collectives in one order on all ranks, wait for none in gradient_ready, and read missing gradients in "
       "backward_end",
       trains("with unused parameters", {{.has_unused = true}, {.accumulation = 2, .has_unused = true}}),
       {2, 3}},
      {"replicas",
       "parameters may have replicas of their own, as experts do",
       "treat each entry of plan->replicas by itself, with its own rank, size and channels",
       trains("with experts", {{.has_unused = true, .has_experts = true}}),
       {3}},
      {"units",
       "the weights of a unit are there in its forward and its backward",
       "give all of a unit's weights a home from unit_enter until the last open unit that lists them is left",
       trains("with units",
              {{.has_units = true}, {.accumulation = 2, .has_experts = true, .has_units = true, .frozen = {1, 2}}}),
       {1, 3}},
      {"subgroups",
       "it works on 4 ranks, in groups of 2 if it has the option shard_size",
       "split a channel on all of its members, sum across the groups too, and claim the weights that another group "
       "updates with is_copy",
       trains("in subgroups", {{.accumulation = 2, .has_units = true, .has_subgroups = true},
                               {.has_unused = true, .has_experts = true, .has_subgroups = true}}),
       {4}},
      {"types",
       "it works with 16-bit weights and mixed gradient types",
       "allocate each buffer in the type that plan->types names for it",
       trains("in bf16", {{.precision = R"({"type": "bf16"})"},
                          {.accumulation = 2, .precision = R"({"type": "bf16", "params": {"accumulation": "fp32"}})"}}),
       {2}},
  };
}

}  // namespace drawbar::conformance
