#include <sys/resource.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/rmsprop.h>

#include <csignal>
#include <fstream>

#include "drawbar/analyze.hpp"
#include "drawbar/nn/as_unit.hpp"
#include "drawbar/nn/embedding_bag_1d.hpp"
#include "drawbar/safetensors.hpp"
#include "drawbar/world.hpp"
#include "support/check.hpp"
#include "support/models.hpp"
#include "support/scratch.hpp"

namespace drawbar::test::checkpoint_test {
namespace {

namespace fs = std::filesystem;

constexpr const char* adam = "optimizer: {type: 'Adam', params: {lr: 0.05}}";

std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename());
  return names;
}

void step_once(Engine& engine, const NamedTensors& model) {
  engine.backward(
      loss_with_gradients(model, [&](size_t i) { return noise(model.parameters[i].second.sizes(), engine.steps()); }));
  engine.step();
}

// A model with a sparse table that may be sharded, a tied weight, a frozen one, running statistics and dropout.
struct Medley : torch::nn::Module {
  Medley(const Config& config, const ModelParallel& layout, bool is_noisy)
      : bag(register_module("bag",
                            nn::EmbeddingBag1D(torch::nn::EmbeddingBagOptions(23, 5).sparse(true), config, layout))),
        rate(is_noisy ? 0.2 : 0) {
    const torch::nn::Linear tied(5, 5);
    for (const char* name : {"first", "second"}) layers.emplace_back(register_module(name, nn::AsUnit(tied)));
    if (is_noisy) layers.emplace_back(register_module("norm", nn::AsUnit(torch::nn::BatchNorm1d(5))));
    frozen = register_parameter("frozen", at::randn({5, 500}), false);
  }

  at::Tensor loss(const at::Tensor& samples) {
    at::Tensor x = bag(at::stack({samples % 23, samples * 7 % 23}, 1));
    for (nn::AsUnit& layer : layers) x = at::dropout(layer(x).tanh(), rate, true);
    return (x.matmul(frozen).to(at::kFloat) - samples.sin().unsqueeze(1)).square().mean();
  }

  nn::EmbeddingBag1D bag;
  std::vector<nn::AsUnit> layers;
  at::Tensor frozen;
  double rate;
};

struct Leg {
  int ranks;
  int stage;
  int tensor_parallel = 1;
  std::string more = adam;
  bool is_noisy = false;
};

// Goes on from the folder's checkpoint, if any, up to step `last`. Leaves a checkpoint, and the weights in a plain
// file.
void run_leg(const fs::path& folder, const Leg& leg, int last) {
  on_ranks(leg.ranks, [&] {
    const ModelParallel layout(leg.tensor_parallel);
    Config config = config_with(leg.stage, leg.more +
                                               ", train_batch_size: 24, gradient_accumulation_steps: 2, scheduler: "
                                               "{type: 'step', params: {step_size: 3, gamma: 0.7}}");
    config.set("train_micro_batch_size_per_gpu", "null");
    at::manual_seed(fs::exists(folder) ? 9 : 1);
    const auto model = std::make_shared<Medley>(config, layout, leg.is_noisy);
    Engine engine(
        model, config,
        {.groups = {{.parameters = {model->bag->weight}, .optimizer = "sparse_adam"}}, .model_parallel = layout});
    at::manual_seed(static_cast<uint64_t>(layout.data_rank()));
    if (const auto loaded = engine.load_checkpoint(folder)) {
      CHECK(loaded->user_json == "{\"steps\": " + std::to_string(engine.steps()) + "}");
    } else {
      engine.set_learning_rate(0.03);
    }
    for (const at::Tensor& batch : engine.loader(at::arange(100).unbind(), {.epochs = 0})) {
      engine.backward(model->loss(batch));
      if (engine.step() && engine.steps() == last) break;
    }
    engine.save_checkpoint(folder, {.user_json = "{\"steps\": " + std::to_string(last) + "}"});
    engine.save_weights(folder / "weights");
    if (rank() == 1)
      std::ofstream(folder / "second_rank") << model->loss(at::arange(9)).item<double>() << model->buffers();
    if (rank() != 1) model->loss(at::arange(9));
  });
}

double difference(const fs::path& a, const fs::path& b) {
  const SafetensorsFile first(a / "weights");
  const SafetensorsFile second(b / "weights");
  double largest = 0;
  for (const auto& [name, entry] : first.entries()) {
    const double own = largest_difference(first.read(name), second.read(name));
    largest = own <= largest ? largest : own;
  }
  return largest;
}

TEST_CASE("a run that stops in the middle of epoch 2 resumes bit for bit on the same ranks and stage") {
  const Scratch scratch;
  const MetricIndex index = analyze(100, [](size_t sample) { return sample % 10; }, "size", scratch.path());
  const std::string sampler =
      ", data_efficiency: {data_sampling: {curriculum_learning: {enabled: true, curriculum_metrics: {size: "
      "{index_to_sample_path: '" +
      index.index_to_sample.string() +
      "', difficulty_type: 'percentile', clustering_type: 'schedule_based', min_difficulty: 2, max_difficulty: 10, "
      "schedule_type: 'fixed_linear', schedule_config: {total_curriculum_step: 8, difficulty_step: 2}}}}}}";
  const std::array settings{
      std::string(adam) + ", bf16: {enabled: true}", adam + sampler,
      std::string("optimizer: {type: 'Lamb'}, fp16: {enabled: true, initial_scale_power: 18, loss_scale_window: 2}"),
      std::string("optimizer: {type: 'Muon'}, bf16: {enabled: true}")};
  for (int stage = 0; const std::string& more : settings) {
    CAPTURE(more);
    const Leg leg{2, stage++, 1, more, true};
    const Scratch runs;
    run_leg(runs / "whole", leg, 10);
    for (const int last : {6, 10}) run_leg(runs / "broken", leg, last);
    CHECK(read_text(runs / "broken/weights") == read_text(runs / "whole/weights"));
    CHECK(read_text(runs / "broken/second_rank") == read_text(runs / "whole/second_rank"));
  }
}

TEST_CASE(
    "a run resumes at any other world size, stage and tensor-parallel size, and between fused_adam and cpu_adam") {
  const Scratch scratch;
  run_leg(scratch / "whole", {1, 0}, 10);
  const std::string offload = adam + std::string(", zero_optimization: {cpu_offload: true}");
  for (int last = 0; const Leg& leg : {Leg{2, 2}, Leg{4, 3, 2}, Leg{3, 1, 3, offload}, Leg{3, 3}, Leg{1, 0}})
    run_leg(scratch / "broken", leg, last += 2);
  CHECK(difference(scratch / "broken", scratch / "whole") < 1e-5);

  const SafetensorsFile weights(scratch / "broken/weights");
  CHECK(weights.read("first.weight").equal(weights.read("second.weight")));
  at::manual_seed(1);
  CHECK(weights.read("frozen").equal(Medley(config_with(0, ""), {}, false).frozen));
  CHECK(scratch.run("grep -lr frozen/values broken | xargs stat -c %i | sort -u | wc -l").out == "1\n");
}

TEST_CASE("a weights-only load works in any precision, survives a step at learning rate 0, and starts a new run") {
  const Scratch scratch;
  on_ranks(2, [&] {
    const NamedTensors model = make_parameters({{7, 9}});
    Engine saver(model, config_with(2, adam));
    for (int step = 1; step <= 3; ++step) {
      step_once(saver, model);
      saver.save_checkpoint(scratch / "run", {.tag = step == 2 ? "best" : ""});
      if (step == 2) saver.save_weights(scratch / "plain");
    }
    const at::Tensor expected = SafetensorsFile(scratch / "plain").read("p0");
    for (int run = 0; run < 3; ++run) {
      const NamedTensors other = make_parameters({{7, 9}});
      Engine engine(other, config_with(run, "bf16: {enabled: true}, optimizer: {type: 'Lion', params: {lr: 0}}"));
      if (run == 0) engine.load_weights(scratch / "plain");
      if (run == 1) engine.load_checkpoint(scratch / "run", {.step = 2, .weights_only = true});
      if (run == 2) CHECK(engine.load_checkpoint(scratch / "run", {.tag = "best", .weights_only = true})->step == 2);
      CHECK(largest_difference(other.parameters[0].second, expected.to(at::kBFloat16)) == 0);
      step_once(engine, other);
      CHECK(engine.steps() == 1);
      CHECK(engine.master_weight("p0").equal(expected));
      CHECK(message_of<InputError>([&] { engine.save_checkpoint(scratch / "run"); }) ==
            has("checkpoints of another run"));
    }
    Engine halved(make_parameters({{7, 9}}), config_with(3, adam).set("fp16.enabled", "true"));
    halved.load_checkpoint(scratch / "run");
    CHECK(halved.master_weight("p0").equal(saver.master_weight("p0")));
    CHECK(halved.optimizer_state("p0", "exp_avg_sq").equal(saver.optimizer_state("p0", "exp_avg_sq")));
    CHECK(halved.loss_scale() == 65536);
  });
}

TEST_CASE("pruning keeps the last N checkpoints and each tag's latest, and removes no other file") {
  const Scratch scratch;
  const NamedTensors model = make_parameters({{3}});
  Engine engine(model, config_with(0, adam));
  CHECK_FALSE(engine.load_checkpoint(scratch / "run"));
  scratch.write("run/notes.txt", "mine");
  for (int step = 1; step <= 6; ++step) {
    step_once(engine, model);
    const Checkpoint saved =
        engine.save_checkpoint(scratch / "run", {.tag = step == 2 || step == 3 ? "best" : "", .keep = 2});
    if (step == 1) scratch.write(saved.folder / "plot.png", "mine");
  }
  CHECK(names_in(scratch / "run") ==
        std::set<std::string>{"notes.txt", "latest", "global_step1", "best", "global_step5", "global_step6"});
  CHECK(names_in(scratch / "run/global_step1") == std::set<std::string>{"plot.png"});
  CHECK(message_of<InputError>([&] { engine.load_checkpoint(scratch / "run", {.step = 1}); }) ==
        has("it has step 6, step 5, step 3"));

  engine.load_checkpoint(scratch / "run", {.tag = "best"});
  step_once(engine, model);
  engine.save_checkpoint(scratch / "run", {.keep = 1});
  CHECK(engine.load_checkpoint(scratch / "run")->step == 4);
  CHECK(engine.load_checkpoint(scratch / "run", {.step = 6})->step == 6);
}

TEST_CASE("a full disk on one rank fails the save on all, and leaves the previous checkpoint whole") {
  const Scratch scratch;
  on_ranks(2, [&] {
    const NamedTensors model = make_parameters({{100'000}});
    Engine engine(model, config_with(2, adam));
    engine.save_checkpoint(scratch / "run");
    step_once(engine, model);
    std::signal(SIGXFSZ, SIG_IGN);
    const rlimit small{200'000, 200'000};
    if (rank() == 1) setrlimit(RLIMIT_FSIZE, &small);
    CHECK(message_of<Error>([&] { engine.save_checkpoint(scratch / "run", {.keep = 1}); }) ==
          has("rank-1.safetensors: cannot write it"));
    CHECK(engine.load_checkpoint(scratch / "run")->step == 0);
    CHECK(model.parameters[0].second.equal(make_parameters({{100'000}}).parameters[0].second));
  });
  CHECK(names_in(scratch / "run") == std::set<std::string>{"global_step0", "latest"});
}

TEST_CASE("loading a damaged file, or with another model, optimizer or batch, names the cause and changes nothing") {
  const Scratch scratch;
  on_ranks(2, [&] {
    const NamedTensors model = make_parameters({{100}, {3}});
    Engine engine(model, config_with(2, adam));
    for (int step = 0; step < 2; ++step) {
      step_once(engine, model);
      engine.save_checkpoint(scratch / "good");
    }
  });
  const fs::path latest = scratch / "run/global_step2";
  const auto refusal = [&](const std::function<void()>& damage,
                           const std::vector<std::vector<int64_t>>& shapes = {{100}, {3}},
                           const std::string& more = adam, const char* accumulation = "2") {
    fs::remove_all(scratch / "run");
    fs::copy(scratch / "good", scratch / "run", fs::copy_options::recursive);
    damage();
    const NamedTensors model = make_parameters(shapes);
    Engine engine(model, config_with(0, more).set("gradient_accumulation_steps", accumulation));
    std::string message = message_of<InputError>([&] { engine.load_checkpoint(scratch / "run"); });
    CHECK(model.parameters[0].second.equal(make_parameters(shapes).parameters[0].second));
    if (message == has("--resume-from")) CHECK(engine.load_checkpoint(scratch / "run", {.step = 1})->step == 1);
    return message;
  };
  const auto change = [&](const std::string& file, const std::string& from, const std::string& to) {
    return [=, &scratch] {
      std::string bytes = read_text(latest / file);
      scratch.write(latest / file, bytes.replace(from.empty() ? bytes.size() - 2 : bytes.find(from), to.size(), to));
    };
  };
  CHECK(refusal([&] { fs::resize_file(latest / "rank-1.safetensors", 100); }) ==
        has("rank-1.safetensors: it has 100 bytes instead of"));
  CHECK(refusal(change("rank-0.safetensors", "", "!")) == has("rank-0.safetensors: its checksum is"));
  CHECK(refusal([&] { fs::remove(latest / "rank-1.safetensors"); }) == has("rank-1.safetensors: cannot read it"));
  CHECK(refusal([&] { fs::resize_file(latest / "manifest.json", 100); }) ==
        has("manifest.json: it is not a JSON object"));
  CHECK(refusal([&] { fs::remove(latest / "manifest.json"); }) == has("manifest.json: cannot read"));
  CHECK(refusal(change("manifest.json", "\"steps\": 2", "\"steps\": 3")) == has("does not match its own checksum"));
  CHECK(refusal(change("manifest.json", "\"version\": 2", "\"version\": 3")) == has("load it with a newer Drawbar"));
  CHECK(refusal([] {}, {{100}, {4}}) == has("\"p1\" is [3] there and [4] here"));
  CHECK(refusal([] {}, {{100}}) == has("this model has no \"p1\""));
  CHECK(refusal([] {}, {{100}, {3}}, "optimizer: {type: 'Lion'}") == has("that is of the kind \"adam/1\""));
  CHECK(refusal([] {}, {{100}, {3}}, adam, "1") == has("set \"train_batch_size\" to 2"));
}

// Two ranks at stage 2 took one step of this Adam in fp16, from weights 0 to 69 with gradients of 0.5, on samples 0
// and 1.
TEST_CASE("a stored checkpoint of format version 1 loads completely") {
  const at::Tensor weight = at::zeros({7, 10}).requires_grad_();
  const at::Tensor count = at::zeros({1}, at::kLong);
  Config config = config_with(0,
                              "gradient_accumulation_steps: 2, gradient_clipping: 0, fp16: {enabled: true, "
                              "initial_scale_power: 4, loss_scale_window: 1}");
  Engine engine({{{"weight", weight}}, {{"count", count}}}, config.set("optimizer.type", "Adam"));
  const std::optional<Checkpoint> loaded =
      engine.load_checkpoint(source_folder() / "tests/fixtures/checkpoint-1", {.tag = "kept"});
  CHECK(loaded->user_json == R"({"note": "é"})");
  CHECK(engine.steps() == 1);

  CHECK(engine.learning_rate() == 0.25);
  CHECK(count.item<int>() == 5);
  CHECK(largest_difference(engine.master_weight("weight"), at::arange(70).view({7, 10}) - 0.25) < 1e-5);
  CHECK(largest_difference(engine.optimizer_state("weight", "exp_avg"), at::full({7, 10}, 0.05)) < 1e-7);
  CHECK(largest_difference(engine.optimizer_state("weight", "exp_avg_sq"), at::full({7, 10}, 0.00025)) < 1e-9);
  CHECK((*engine.loader(at::arange(9).unbind(), {.shuffle = false}).begin()).item<int>() == 2);
  const at::Tensor drawn = at::rand({3});
  at::manual_seed(11);
  CHECK(drawn.equal(at::rand({3})));
  // The scale first doubles after the second clean step.
  for (int micro_batch = 0; micro_batch < 4; ++micro_batch) step_once(engine, {{{"weight", weight}}});
  CHECK(engine.loss_scale() == 32);
}

TEST_CASE("a checkpoint's own folder can be loaded, reports its damage, and cannot be saved into") {
  const Scratch scratch;
  Engine engine(make_parameters({{3}}), config_with(0, adam));
  const fs::path saved = engine.save_checkpoint(scratch / "run").folder;
  engine.set_learning_rate(0.5);
  engine.load_checkpoint(saved);
  CHECK(engine.learning_rate() == 0.05);
  CHECK(message_of<InputError>([&] { engine.save_checkpoint(saved); }) == has("this is one checkpoint"));
  CHECK(message_of<InputError>([&] { engine.save_checkpoint(scratch / "run", {.tag = "\xFF"}); }) == has("not UTF-8"));
  REQUIRE(scratch.run("sed -i 's/$/\\r/' run/*/manifest.json").status == 0);
  CHECK(engine.load_checkpoint(saved)->folder == saved);
  fs::remove(saved / "rank-0.safetensors");
  CHECK(message_of<InputError>([&] { engine.load_checkpoint(saved); }) == has("rank-0.safetensors: cannot read it"));
}

TEST_CASE("saving within a step, or with a client optimizer whose state cannot be read, is refused") {
  const Scratch scratch;
  const NamedTensors model = make_parameters({{3}});
  const auto client = std::make_shared<torch::optim::RMSprop>(std::vector{model.parameters[0].second});
  Engine engine(model, config_with(0, "gradient_accumulation_steps: 2"), {.groups = {{.client = client}}});
  CHECK(message_of<InputError>([&] { engine.save_checkpoint(scratch / "run"); }) ==
        has("use a plugin, or save_weights"));
  step_once(engine, model);
  CHECK(message_of<Error>([&] { engine.save_weights(scratch / "plain"); }) == has("only between steps"));
}

}  // namespace
}  // namespace drawbar::test::checkpoint_test
