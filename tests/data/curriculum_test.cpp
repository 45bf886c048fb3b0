#include <ATen/ops/arange.h>

#include <set>

#include "drawbar/analyze.hpp"
#include "drawbar/world.hpp"
#include "support/check.hpp"
#include "support/models.hpp"
#include "support/scratch.hpp"

namespace drawbar::test::curriculum_test {
namespace {

using Numbers = std::vector<int64_t>;

constexpr std::array halves{"bf16: {enabled: true}", "fp16: {enabled: true, initial_scale_power: 8}"};
constexpr const char* from_2_to_10 =
    "min_difficulty: 2, max_difficulty: 10, schedule_config: {total_curriculum_step: 8, difficulty_step: 2";

Config batch_of(int size, const std::string& more) {
  return Config::parse("train_batch_size: " + std::to_string(size) + ", optimizer: {type: 'Adam'}, " + more);
}
std::string legacy(const std::string& schedule) {
  return "curriculum_learning: {enabled: true, curriculum_type: 'seqlen', " + schedule + "}";
}
std::string sampler(const std::string& metrics) {
  return "data_efficiency: {enabled: true, seed: 7, data_sampling: {enabled: true, curriculum_learning: {enabled: "
         "true, "
         "data_cluster_path: 'unused', curriculum_metrics: {" +
         metrics + "}}}}";
}

// The lengths that the model sees in ten steps. The loader must have been told the same.
Numbers lengths_under(const Config& config, const EngineOptions& options = {}) {
  const NamedTensors model = make_parameters({{10}});
  Engine engine(model, config, options);
  const std::vector<at::Tensor> samples = noise({20, 10}, 0).unbind();
  const auto cut = [](const at::Tensor& batch, const Difficulties& now) {
    return batch.narrow(1, 0, now.at("seqlen"));
  };
  Numbers lengths;
  for (const at::Tensor& batch : engine.loader(samples).post_process(cut)) {
    const int64_t length = engine.sequence_length().value();
    engine.backward(batch.matmul(model.parameters[0].second.narrow(0, 0, length)).square().mean());
    if (engine.step()) lengths.push_back(length);
  }
  engine.evaluate(samples, [&](const at::Tensor& batch) {
    CHECK_FALSE(engine.sequence_length());
    return batch.mean();
  });
  return lengths;
}

TEST_CASE("the legacy curriculum_learning block gives DeepSpeed's sequence lengths") {
  on_ranks(2, [] {
    for (const std::string half : halves) {
      CHECK(lengths_under(
                batch_of(2, half + ", " +
                                legacy("min_difficulty: 1, max_difficulty: 5, schedule_type: 'fixed_discrete', "
                                       "schedule_config: {difficulty: [1, 2, 3, 4, 5], max_step: [2, 4, 6, 8]}"))) ==
            Numbers{1, 1, 2, 2, 3, 3, 4, 4, 5, 5});
      CHECK(lengths_under(
                batch_of(2, half + ", " + legacy(from_2_to_10 + std::string("}, schedule_type: 'fixed_linear'")))) ==
            Numbers{2, 4, 4, 6, 6, 8, 8, 10, 10, 10});
    }
  });
}

TEST_CASE("curriculum schedules count optimizer steps, skipped ones too, whether built in, plugins or functions") {
  const Config root = batch_of(2, legacy(from_2_to_10 + std::string(", root_degree: 2}, schedule_type: 'Fixed_Root'")));
  // 2 + 8 sqrt(n / 8) is 4.8, 6, 6.9, 7.7, 8.3, 8.9, 9.5 and 10.
  const Numbers expected{4, 6, 6, 6, 8, 8, 8, 10, 10, 10};
  CHECK(lengths_under(Config(root).set("gradient_accumulation_steps", "2")) == expected);
  CHECK(lengths_under(Config(root).set("fp16", "{enabled: true, initial_scale_power: 30}")) == expected);

  Config other = batch_of(
      2, legacy("min_difficulty: 1, max_difficulty: 10, schedule_type: 'example', schedule_config: {period: 2}"));
  CHECK(lengths_under(other.set("plugin_paths", (build_folder() / "examples").string())) ==
        Numbers{1, 1, 2, 2, 4, 4, 8, 8, 10, 10});
  const Config custom = batch_of(2, legacy("min_difficulty: 1, max_difficulty: 10, schedule_type: 'custom'"));
  CHECK(lengths_under(custom, {.schedules = {{"seqlen", [](int64_t step) { return 11 - step; }}}}) ==
        Numbers{10, 9, 8, 7, 6, 5, 4, 3, 2, 1});
  CHECK(message_of<InputError>([&] { lengths_under(custom); }) == has("gives no function"));
}

TEST_CASE("a min_difficulty below the difficulty_step never gives a sequence length of 0") {
  CHECK(lengths_under(batch_of(2, legacy("min_difficulty: 4, max_difficulty: 8, schedule_type: 'fixed_linear', "
                                         "schedule_config: {total_curriculum_step: 4, difficulty_step: 8}"))) ==
        Numbers{4, 4, 4, 8, 8, 8, 8, 8, 8, 8});
}

TEST_CASE("a curriculum schedule that cannot work is refused when the config is loaded") {
  const auto refusal = [](const std::string& schedule) {
    return message_of<InputError>([&] { const Engine engine(make_parameters({{1}}), batch_of(1, legacy(schedule))); });
  };
  const std::string ramp =
      "schedule_type: 'fixed_linear', schedule_config: {total_curriculum_step: 8, difficulty_step: ";
  CHECK(refusal("min_difficulty: 9, max_difficulty: 8, " + ramp + "1}") ==
        has("min_difficulty\" is 9, above the maximum of 8"));
  CHECK(refusal("min_difficulty: 1, max_difficulty: 8, " + ramp + "0}") == has("difficulty_step\" is 0"));
  CHECK(refusal("min_difficulty: 0, max_difficulty: 8, " + ramp + "1}") == has("make it 1 or more"));
  CHECK(refusal("max_difficulty: 8, " + ramp + "1}") == has("min_difficulty\" is missing"));
  CHECK(refusal("min_difficulty: 1, max_difficulty: 8, schedule_type: 'fixed_discrete', schedule_config: {difficulty: "
                "[1, 8], max_step: [2, 4]}") == has("has 2 values and \"max_step\" 2"));
  CHECK(refusal("min_difficulty: 4, max_difficulty: 8, schedule_type: 'fixed_discrete', schedule_config: {difficulty: "
                "[4, 0], max_step: [2]}") == has("below 1"));
  CHECK(refusal("min_difficulty: 1, max_difficulty: 8, schedule_type: 'fixed_liner'") == has("fixed_linear"));
}

TEST_CASE("with a single cluster, 11 steps train on 20 samples and the callback sees each difficulty") {
  on_ranks(2, [] {
    for (const std::string half : halves) {
      const NamedTensors model = make_parameters({{10}});
      Engine engine(
          model,
          batch_of(
              2, half + ", " +
                     sampler(std::string("dummy_metric: {index_to_sample_path: 'dummy', index_to_metric_path: 'dummy', "
                                         "difficulty_type: 'value', clustering_type: 'single_cluster', schedule_type: "
                                         "'fixed_root', ") +
                             from_2_to_10 + ", root_degree: 1}}")),
          {.model_parallel = ModelParallel(1)});
      Numbers seen;
      const auto note = [&](const at::Tensor& batch, const Difficulties& now) {
        seen.push_back(now.at("dummy_metric"));
        return batch;
      };
      for (const at::Tensor& batch : engine.loader(noise({20, 10}, 0).unbind()).post_process(note)) {
        engine.backward(batch.matmul(model.parameters[0].second).square().mean());
        engine.step();
        if (engine.steps() == 11) break;
      }
      CHECK(seen == Numbers{2, 4, 4, 6, 6, 8, 8, 10, 10, 10, 10});
      CHECK(engine.skipped_steps() < 11);
    }
  });
}

constexpr int64_t sample_count = 53;
int64_t size_of(size_t sample) { return static_cast<int64_t>(sample * 7 % 10) + 1; }
int64_t depth_of(size_t sample) { return static_cast<int64_t>(sample * 20 % sample_count) - 20; }

std::string metric_block(const Scratch& scratch, const std::string& name, const std::string& rest) {
  const MetricIndex index = analyze(sample_count, name == "size" ? size_of : depth_of, name, scratch.path());
  return name + ": {index_to_sample_path: '" + index.index_to_sample.string() + "', index_to_metric_path: '" +
         index.index_to_metric.string() + "', clustering_type: 'schedule_based', " + rest + "}, ";
}

struct Drawn {
  int64_t sample;
  Difficulties difficulties;
  bool operator==(const Drawn&) const = default;
  friend std::ostream& operator<<(std::ostream& out, const Drawn& drawn) { return out << drawn.sample; }
};

// Returns the samples of all global batches, in order. A new loader takes over every `stretch` micro-batches.
std::vector<Drawn> draws_under(const Config& config, int steps, const EngineOptions& options = {}, int stretch = 1000) {
  const NamedTensors model = make_parameters({{1}});
  Engine engine(model, config, options);
  std::vector<Drawn> draws;
  const auto note = [&](const at::Tensor& batch, const Difficulties& now) {
    const at::Tensor twins = engine.tensor_group().all_gather(batch);
    CHECK(twins.equal(batch.expand_as(twins)));
    for (const at::Tensor& sample : engine.data_group().all_gather(batch).flatten().unbind())
      draws.push_back({sample.item<int64_t>(), now});
    return batch;
  };
  while (engine.steps() < steps) {
    for (int taken = 0; const at::Tensor& batch : engine.loader(at::arange(sample_count).unbind()).post_process(note)) {
      engine.backward(model.parameters[0].second.mul(batch).mean().mul(1e-3));
      engine.step();
      if (engine.steps() == steps || ++taken == stretch) break;
    }
  }
  return draws;
}

// At each difficulty, all that is drawn is admitted. If it lasts for 100 draws, all that is admitted is drawn.
void check_draws(const std::vector<Drawn>& draws, const std::function<bool(size_t, const Difficulties&)>& is_admitted) {
  std::map<Difficulties, std::multiset<size_t>> by_difficulty;
  for (const Drawn& drawn : draws) by_difficulty[drawn.difficulties].insert(static_cast<size_t>(drawn.sample));
  CHECK(by_difficulty.size() >= 3);
  for (const auto& [difficulties, samples] : by_difficulty) {
    for (size_t sample = 0; sample < sample_count; ++sample) {
      if (samples.size() >= 100 || samples.contains(sample))
        CHECK(samples.contains(sample) == is_admitted(sample, difficulties));
    }
  }
}

constexpr const char* by_size =
    "difficulty_type: 'value', min_difficulty: 2, max_difficulty: 10, schedule_type: 'fixed_discrete', "
    "schedule_config: {difficulty: [2, 5, 10], max_step: [50, 120]}";

TEST_CASE("no sample harder than the difficulty is drawn, and every admitted one is") {
  const Scratch scratch;
  const std::string metric = metric_block(scratch, "size", by_size);
  on_ranks(2, [&] {
    for (const std::string half : halves) {
      const std::vector<Drawn> draws = draws_under(batch_of(2, half + ", " + sampler(metric)), 220);
      check_draws(draws, [](size_t sample, const Difficulties& now) { return size_of(sample) <= now.at("size"); });
      std::set<int64_t> first_round;
      for (size_t i = 0; i < 11; ++i) first_round.insert(draws[i].sample);
      CHECK(first_round.size() == 11);
    }
  });
}

TEST_CASE("the sampler draws only admitted samples with two metrics at once, and when the difficulty falls") {
  const Scratch scratch;
  const std::string metrics =
      metric_block(scratch, "size", by_size) +
      metric_block(scratch, "depth",
                   "difficulty_type: 'percentile', min_difficulty: 1, max_difficulty: 10, schedule_type: 'custom'");
  const auto depth = [](int64_t batch) {
    return std::array<int64_t, 4>{4, 10, 3, 7}.at(static_cast<size_t>((batch - 1) / 40 % 4));
  };
  check_draws(draws_under(batch_of(8, sampler(metrics)), 160, {.schedules = {{"depth", depth}}}),
              [](size_t sample, const Difficulties& now) {
                // A unit is 5 samples, and the maximum admits the other 3 too.
                return size_of(sample) <= now.at("size") &&
                       (now.at("depth") == 10 || depth_of(sample) + 20 < 5 * now.at("depth"));
              });
}

TEST_CASE(
    "sampled batches depend only on the seed, whatever the ranks, the layout, the micro-batches and the loaders") {
  const Scratch scratch;
  const Config config = batch_of(12, sampler(metric_block(scratch, "size", by_size)));
  const std::vector<Drawn> expected = draws_under(config, 60);
  CHECK(draws_under(Config(config).set("data_efficiency.seed", "8"), 60) != expected);
  on_ranks(3,
           [&] { CHECK(draws_under(Config(config).set("gradient_accumulation_steps", "2"), 60, {}, 7) == expected); });
  on_ranks(4, [&] { CHECK(draws_under(config, 60, {.model_parallel = ModelParallel(2)}) == expected); });
}

TEST_CASE("a truncated or mismatched index, or a first difficulty that admits no sample, is refused by name") {
  const Scratch scratch;
  const auto refusal = [&](const std::function<void()>& damage, const std::string& rest = by_size) {
    const Config config = batch_of(2, sampler(metric_block(scratch, "size", rest)));
    damage();
    return message_of<InputError>([&] { draws_under(config, 1); });
  };
  const auto file = [&](const std::string& name) { return scratch / ("size/size_" + name); };
  const auto replace = [&](const std::string& name, const std::string& by) {
    for (const char* ending : {".idx", ".bin"}) std::filesystem::rename(file(by + ending), file(name + ending));
  };
  CHECK(refusal([&] { std::filesystem::resize_file(file("index_to_sample.idx"), 60); }) ==
        has("size_index_to_sample.idx: it is cut short"));
  CHECK(refusal([&] { std::filesystem::resize_file(file("index_to_sample.bin"), 52); }) ==
        has("size_index_to_sample.bin: it is cut short"));
  CHECK(refusal([&] { scratch.write(file("index_to_metric.idx"), "junk"); }) ==
        has("size_index_to_metric.idx: it is no index file"));
  CHECK(refusal([&] { std::filesystem::remove(file("index_to_metric.bin")); }) ==
        has("size_index_to_metric.bin: cannot read"));
  CHECK(refusal([&] { replace("index_to_sample", "sample_to_metric"); }) ==
        has("size_index_to_sample: it does not list each sample once"));
  CHECK(refusal([&] { replace("index_to_metric", "sample_to_metric"); }) ==
        has("size_index_to_metric: it does not have one value for each"));
  CHECK(refusal([&] { analyze(50, size_of, "size", scratch.path()); }) ==
        has("an index of 50 samples, but the dataset has 53"));
  CHECK(refusal([] {},
                "difficulty_type: 'value', min_difficulty: 0, max_difficulty: 0, schedule_type: 'fixed_discrete', "
                "schedule_config: {difficulty: 0}") == has("\"size\" is 0 (the easiest sample needs 1)"));
}

TEST_CASE("index files have DeepSpeed's layout, in the narrowest integer type") {
  const Scratch scratch;
  const auto little = [](const Numbers& numbers, size_t width) {
    std::string bytes;
    for (const int64_t number : numbers) bytes.append(reinterpret_cast<const char*>(&number), width);
    return bytes;
  };
  const auto header = [&](int64_t type, int64_t rows) {
    return "MMIDIDX" + little({0}, 2) + little({1}, 8) + little({type}, 1) + little({rows, 2}, 8);
  };
  analyze(3, [](size_t sample) { return sample == 1 ? -300 : 5; }, "m", scratch.path());
  CHECK(read_text(scratch / "m/m_index_to_metric.bin") == little({-300, 5}, 2));
  CHECK(read_text(scratch / "m/m_index_to_metric.idx") == header(3, 2) + little({1, 1}, 4) + little({0, 2, 0, 2}, 8));
  CHECK(read_text(scratch / "m/m_index_to_sample.bin") == little({1, 0, 2}, 1));
  CHECK(read_text(scratch / "m/m_index_to_sample.idx") == header(1, 2) + little({1, 2}, 4) + little({0, 1, 0, 2}, 8));
  CHECK(read_text(scratch / "m/m_sample_to_metric.bin") == little({5, -300, 5}, 2));
  CHECK(message_of<Error>([&] {
          analyze(999, [](size_t) -> int64_t { throw Error("no good"); }, "m", scratch.path());
        }) == "no good");
}

}  // namespace
}  // namespace drawbar::test::curriculum_test
