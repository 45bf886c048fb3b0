#include "host/optimizer.hpp"

#include <ATen/ops/zeros.h>

#include <nlohmann/json.hpp>

#include "config/settings.hpp"
#include "machine/services.hpp"
#include "support/formulas.hpp"
#include "support/instruction_sets.hpp"
#include "support/models.hpp"
#include "support/scratch.hpp"
#include "tensor/buffer.hpp"

namespace drawbar::test::optimizer_test {
namespace {

struct Case {
  std::string block;
  Formula formula;
};

std::vector<Case> cases() {
  const AdamValues values{.lr = 0.02, .beta1 = 0.8, .beta2 = 0.9, .eps = 0.01, .decay = 0.3};
  AdamValues uncorrected = values;
  uncorrected.corrects = false;
  const auto tuned = [&](const std::string& type, const std::string& more = "") {
    return "{type: '" + type + "', params: {lr: 0.02, betas: [0.8, 0.9], eps: 0.01, weight_decay: 0.3" + more + "}}";
  };
  return {
      {"{type: 'fused_adam'}", adam({}, true)},
      {tuned("fused_adam"), adam(values, true)},
      {tuned("cpu_adam", ", adam_w_mode: false, bias_correction: false"), adam(uncorrected, false)},
      {tuned("torch_adam"), adam(values, false)},
      {tuned("torch_adamw"), adam(values, true)},
      {"{type: 'Lamb'}", lamb({}, false, 0.01, 10)},
      {tuned("Lamb"), lamb(values, false, 0.01, 10)},
      {tuned("Lamb", ", bias_correction: false, eps_inside_sqrt: true, min_coeff: 1.5, max_coeff: 2"),
       lamb(uncorrected, true, 1.5, 2)},
      {"{type: 'Lion', params: {lr: 0.02, betas: [0.5, 0.75], weight_decay: 0.3}}",
       lion({.lr = 0.02, .beta1 = 0.5, .beta2 = 0.75, .decay = 0.3})},
      {"{type: 'SGD', params: {lr: 0.1, weight_decay: 0.3}}", sgd(0.1, 0, 0, 0.3, false)},
      {"{type: 'SGD', params: {lr: 0.1, momentum: 0.8, dampening: 0.4}}", sgd(0.1, 0.8, 0.4, 0, false)},
      {"{type: 'SGD', params: {lr: 0.1, momentum: 0.8, nesterov: true, weight_decay: 0.3}}",
       sgd(0.1, 0.8, 0, 0.3, true)},
      {"{type: 'Adagrad'}", adagrad(0.01, 0, 0, 0)},
      {"{type: 'Adagrad', params: {lr_decay: 0.2, weight_decay: 0.3, initial_accumulator_value: 0.5}}",
       adagrad(0.01, 0.2, 0.3, 0.5)},
      {"{type: 'Muon'}", muon(0.02, 0.95, {.lr = 3e-4, .beta2 = 0.95, .eps = 1e-10})},
      {tuned("Muon", ", muon_lr: 0.05, momentum: 0.6"), muon(0.05, 0.6, values)},
      {tuned("ademamix", ", beta3: 0.95, alpha: 3, warmup_steps: 4"), ademamix(values, 0.95, 3, 4)},
  };
}

// The buckets are small, so that shard boundaries cut the matrices.
void check_against_formula(const Case& c, int stage, const std::string& precision,
                           const std::function<void(const Engine&, const Reference&)>& inspect = {}) {
  INFO(c.block, " at stage ", stage, " in ", precision);
  NamedTensors model = make_parameters({{1}, {7}, {17}, {129}, {9, 40}, {33, 5}, {2, 6, 7}, {4, 3, 3, 2}, {6, 6}});
  model.parameters.back().first = "Embed.weight";
  Config config =
      config_with(stage, "gradient_clipping: 2, sharding: {params: {bucket_size: 100}}, optimizer: " + c.block);
  config.set("plugin_paths", (build_folder() / "examples").string()).set("precision.type", precision);
  Engine engine(model, precision == "fp16" ? config.set("fp16.initial_scale_power", "8") : config);
  std::vector<Reference> references = references_of(model);

  for (int step = 0; step < 6; ++step) {
    const auto gradient_of = [&](size_t i, int source) {
      return summable(references[i].weight.sizes(), (step * 100) + (source * 10) + static_cast<int>(i));
    };
    // The ranks' gradients differ, but their mean is exactly source 0's.
    engine.backward(loss_with_gradients(model, [&](size_t i) {
      return gradient_of(i, 0).add(gradient_of(i, 1), (2 * engine.rank()) + 1 - engine.world_size());
    }));
    engine.step();
    double squares = 0;
    for (size_t i = 0; i < references.size(); ++i) squares += gradient_of(i, 0).square().sum().item<double>();
    const double clip = 2 / (std::sqrt(squares) + 1e-6);
    for (size_t i = 0; i < references.size(); ++i)
      advance(references[i], c.formula, gradient_of(i, 0).to(at::kDouble).mul(clip));
  }
  for (size_t i = 0; i < references.size(); ++i) {
    const at::Tensor master = engine.master_weight(references[i].name);
    CHECK_MESSAGE(largest_difference(master, references[i].weight) < 5e-6, references[i].name);
    const at::ScalarType half = precision == "fp16" ? at::kHalf : at::kBFloat16;
    CHECK(largest_difference(model.parameters[i].second, precision == "fp32" ? master : master.to(half)) == 0);
    if (inspect) inspect(engine, references[i]);
  }
}

TEST_CASE("each optimizer follows its formula at every stage and rank count") {
  for (const int ranks : {1, 2, 3}) {
    on_ranks(ranks, [] {
      for (const Case& c : cases()) {
        for (const int stage : {0, 1, 2}) check_against_formula(c, stage, "fp32");
      }
    });
  }
}

TEST_CASE("each optimizer follows its formula with 16-bit weights, and on each instruction set") {
  for_each_instruction_set([] {
    for (const Case& c : cases()) {
      for (const char* precision : {"fp32", "bf16", "fp16"}) check_against_formula(c, 2, precision);
    }
  });
}

TEST_CASE("Lamb's trust ratios are those of whole tensors, and can be read back") {
  on_ranks(3, [] {
    check_against_formula({"{type: 'Lamb'}", lamb({}, false, 0.01, 10)}, 2, "bf16",
                          [](const Engine& engine, const Reference& reference) {
                            CHECK(engine.optimizer_state(reference.name, "trust_ratio").item<double>() ==
                                  near(reference.trust_ratio, 1e-5));
                          });
  });
}

TEST_CASE("Lion does not move a weight without a gradient, and Lamb's trust ratio for zero weights is 1") {
  const NamedTensors model = make_parameters({{40}, {40}});
  const at::Tensor unused = model.parameters[0].second.detach().clone();
  model.parameters[1].second.detach().zero_();
  Engine engine(model, config_with(0, "optimizer: {type: 'Lamb', params: {min_coeff: 3}}"),
                {.groups = {{.parameters = {model.parameters[0].second}, .optimizer = "Lion"}}});
  engine.backward(model.parameters[1].second.sum());
  engine.step();
  CHECK(model.parameters[0].second.equal(unused));
  CHECK(engine.optimizer_state("p1", "trust_ratio").item<double>() == 1);
}

TEST_CASE("Muon's Newton-Schulz iteration runs in 16 bits where the device has fast 16-bit matmuls") {
  const host::Choice choice =
      config::resolve(config_with(0, "optimizer: {type: 'Muon', params: {lr: 1, ns_method: 'standard'}}"), 1)
          .optimizer.value();
  const at::Tensor gradient = noise({12, 20}, 0);
  Reference reference = references_of({.parameters = {{"w", at::zeros({12, 20})}}})[0];
  advance(reference, muon(1, 0.95, {}), gradient);

  drawbar_host services = machine::services();
  services.has_fast_matmul = [](drawbar_device /*device*/, drawbar_type /*type*/) { return 1; };
  const at::Tensor master = at::zeros({12, 20});
  const at::Tensor weight = master.to(at::kBFloat16);
  const at::Tensor momentum = master.clone();
  const std::array<float*, 2> state{momentum.data_ptr<float>(), nullptr};
  const drawbar_parameter parameter{sizeof(drawbar_parameter), "w", master.sizes().data(), 2, 240};
  const drawbar_slice slice{sizeof(drawbar_slice),
                            &parameter,
                            0,
                            240,
                            tensor::buffer_of(gradient),
                            master.data_ptr<float>(),
                            tensor::buffer_of(weight),
                            state.data(),
                            nullptr,
                            0,
                            nullptr,
                            0};
  const host::OptionView options(choice.options);
  host::Optimizer(choice).update(
      {sizeof(drawbar_step), &services, 1, options.get(), 1, {DRAWBAR_CPU, 0}, nullptr, 0, nullptr},
      std::array{&slice});
  CHECK(largest_difference(master, reference.weight) < 0.03);
  CHECK(master.equal(weight.to(at::kFloat)));
}

TEST_CASE("all 16 ways to configure Adam select the variant and decay mode that DeepSpeed does, and its results") {
  for (int row = 0; row < 16; ++row) {
    const bool is_adamw = (row & 1) != 0;
    const bool w_mode = (row & 2) != 0;
    const bool offloads = (row & 4) != 0;
    const bool uses_torch = (row & 8) != 0;
    const bool decoupled = is_adamw || w_mode;
    const nlohmann::json json{
        {"train_batch_size", 1},
        {"gradient_clipping", 1.0},
        {"fp16", {{"enabled", true}, {"initial_scale_power", 8}}},
        {"zero_optimization", {{"stage", 2}, {"cpu_offload", offloads}}},
        {"optimizer",
         {{"type", is_adamw ? "AdamW" : "Adam"},
          {"params", {{"lr", 0.01}, {"weight_decay", 0.5}, {"adam_w_mode", w_mode}, {"torch_adam", uses_torch}}}}}};
    CAPTURE(json.dump());
    const std::string torch_plugin = decoupled ? "torch_adamw" : "torch_adam";
    const std::string own_plugin = offloads ? "cpu_adam" : "fused_adam";
    const std::string label =
        (uses_torch ? torch_plugin : own_plugin) + (decoupled ? " (decoupled decay)" : " (L2 decay)");

    const NamedTensors model = make_parameters({{50}});
    Engine engine(model, Config::parse(json.dump()));
    CHECK(engine.summary() == has("optimizer " + label));
    const config::Settings again =
        config::resolve(Config::parse(config::resolve(Config::parse(json.dump()), 1).json), 1, true);
    CHECK(again.optimizer.value().label() == label);

    std::array references{references_of(model)[0], references_of(model)[0]};
    for (int step = 0; step < 3; ++step) {
      const at::Tensor gradient = summable({50}, step);
      engine.backward(model.parameters[0].second.mul(gradient).sum());
      engine.step();
      const at::Tensor clipped = gradient.div(gradient.norm().add(1e-6));
      advance(references[0], adam({.lr = 0.01, .decay = 0.5}, decoupled), clipped);
      advance(references[1], adam({.lr = 0.01, .decay = 0.5}, !decoupled), clipped);
    }
    CHECK(largest_difference(engine.master_weight("p0"), references[0].weight) < 1e-6);
    CHECK(largest_difference(engine.master_weight("p0"), references[1].weight) > 1e-3);
  }
}

TEST_CASE("weight decay defaults to 0.01 only for torch's AdamW, and the two offload keys exclude each other") {
  const auto decay_of = [](const std::string& params) {
    const host::Choice choice =
        config::resolve(config_with(0, "optimizer: {type: 'AdamW', params: " + params + "}"), 1).optimizer.value();
    return host::find_option(choice.options, "weight_decay")->number;
  };
  CHECK(decay_of("{torch_adam: true}") == 0.01);
  CHECK(decay_of("{}") == 0);
  Config config = config_with(2, "optimizer: {type: 'Adam'}")
                      .set("zero_optimization.offload_optimizer", "{device: 'cpu', pin_memory: true}");
  CHECK(config::resolve(config, 1, true).optimizer.value().plugin.name() == "cpu_adam");
  CHECK(message_of<InputError>([&] { config::resolve(config.set("zero_optimization.cpu_offload", "false"), 1); }) ==
        has("keep one"));
}

}  // namespace
}  // namespace drawbar::test::optimizer_test
