// The optimizers whose state is not one float for each element, across stages, ranks and resumes.
#include <ATen/ops/cat.h>
#include <ATen/ops/zeros_like.h>

#include "drawbar/checkpoint_reader.hpp"
#include "drawbar/resolved_config.hpp"
#include "drawbar/safetensors.hpp"
#include "drawbar/world.hpp"
#include "support/check.hpp"
#include "support/formulas.hpp"
#include "support/models.hpp"
#include "support/scratch.hpp"

namespace drawbar::test::shared_state_test {
namespace {

// Takes one step on all tensors, in double precision.
using ModelFormula = std::function<void(std::vector<Reference>&, const std::vector<at::Tensor>& gradients)>;

ModelFormula for_each_tensor(const Formula& formula) {
  return [=](std::vector<Reference>& all, const std::vector<at::Tensor>& gradients) {
    for (size_t i = 0; i < all.size(); ++i) advance(all[i], formula, gradients[i]);
  };
}

double root_mean_square(const at::Tensor& values) { return values.square().mean().sqrt().item<double>(); }

// `m` holds the rows' averages and `v` the columns', or for a vector the elements'.
Formula adafactor(double lr, double decay_power, double limit, double weight_decay) {
  return [=](Reference& r, const at::Tensor& g) {
    const double share = std::pow(r.t, decay_power);
    const at::Tensor squares = g.square();
    at::Tensor estimate = r.v = ((1 - share) * r.v) + (share * (g.dim() > 1 ? squares.mean(-2, true) : squares));
    if (g.dim() > 1) {
      r.m = ((1 - share) * r.m) + (share * squares.mean(-1, true));
      estimate = r.m * r.v / r.m.mean(-2, true);
    }
    const at::Tensor update = g / estimate.sqrt().clamp_min(1e-7);
    const double size = std::max(1e-3, root_mean_square(r.weight)) * std::min(lr, 1 / std::sqrt(r.t));
    r.weight =
        (r.weight * (1 - (lr * weight_decay))) - (size * update / std::max(1.0, root_mean_square(update) / limit));
  };
}

// As in the paper, with z in `m` and the average x in `slow`. The weight of step t in it is t times its rate squared.
Formula schedule_free(double lr, double warmup, double decay) {
  return [=](Reference& r, const at::Tensor& g) {
    const double rate = lr * std::min(1.0, r.t / warmup);
    if (r.t == 1) r.m = r.weight;
    r.v = (0.999 * r.v) + (0.001 * g.square());
    r.m = r.m - (rate * ((g / ((r.v / (1 - std::pow(0.999, r.t))).sqrt() + 1e-8)) + (decay * r.weight)));
    r.trust_ratio += r.t * rate * rate;
    const double share = r.t * rate * rate / r.trust_ratio;
    r.slow = ((1 - share) * r.slow) + (share * r.m);
    r.weight = (0.9 * r.slow) + (0.1 * r.m);
  };
}

// As in the paper, with s in `slow`. The estimate reads every `stride`th element.
ModelFormula prodigy(double d, double decay, int64_t stride) {
  return [=, numerator = 0.0, starts = std::vector<at::Tensor>()](std::vector<Reference>& all,
                                                                  const std::vector<at::Tensor>& gradients) mutable {
    const double beta3 = std::sqrt(0.999);
    const auto picked = [&](const at::Tensor& values) { return values.flatten().slice(0, 0, std::nullopt, stride); };
    double denominator = 0;
    numerator *= beta3;
    for (size_t i = 0; Reference& r : all) {
      if (starts.size() == i) starts.push_back(r.weight);
      const at::Tensor& g = gradients[i];
      r.m = (0.9 * r.m) + (0.1 * d * g);
      r.v = (0.999 * r.v) + (0.001 * d * d * g.square());
      r.slow = (beta3 * r.slow) + (d * d * g);
      numerator += d * d * picked(g * (starts[i++] - r.weight)).sum().item<double>();
      denominator += picked(r.slow).abs().sum().item<double>();
    }
    const double rate = std::exchange(d, std::max(d, numerator / denominator));
    for (Reference& r : all) r.weight = (r.weight * (1 - (rate * decay))) - (rate * r.m / (r.v.sqrt() + (d * 1e-8)));
  };
}

NamedTensors make_model() {
  NamedTensors model = make_parameters({{}, {7}, {700}, {19, 40}, {33, 5}, {2, 6, 7}, {4, 3, 3, 2}, {1, 300}});
  for (const auto& named : model.parameters) model.units.emplace_back(Unit::Tensors{named.second});
  return model;
}

// The gradients point the same way from step to step, so that Prodigy's step size grows.
at::Tensor gradient_at(const at::Tensor& weight, int64_t step) {
  return summable(weight.sizes(), 0) + (summable(weight.sizes(), step + 1) / 2);
}

// Returns a config with two parameter groups, and buckets so small that shards cut through rows and blocks. The mean of
// the ranks' gradients is exact.
Config config_for(int stage, const std::string& optimizer, const std::string& precision = "fp32") {
  return config_with(
             stage,
             "gradient_clipping: 0, gradient_allreduce_op: 'sum', sharding: {params: {bucket_size: 200}}, optimizer: " +
                 optimizer)
      .set("optimizer.groups", "[{names: 'p[23]'}]")
      .set("precision.type", precision);
}

void take_steps(Engine& engine, const NamedTensors& model, int64_t last) {
  while (engine.steps() < last) {
    at::Tensor loss;
    for (size_t i = 0; const auto& [name, weight] : model.parameters) {
      const at::Tensor gradient =
          engine.prepare(gradient_at(weight, engine.steps()) * (rank() == world_size() - 1 ? 1 : 0));
      const at::Tensor term = model.units[i++].run(
          [&](const Unit::Tensors&) { return Unit::Tensors{(weight * gradient).sum(at::kFloat)}; }, {})[0];
      loss = loss.defined() ? loss + term : term;
    }
    engine.backward(loss);
    engine.step();
  }
}

constexpr int64_t steps_in_leg = 2;
constexpr int64_t all_steps = 6 * steps_in_leg;

// Each leg resumes on other ranks and at another stage. Returns the last checkpoint.
std::filesystem::path train_in_legs(const Scratch& scratch, const std::string& optimizer,
                                    const std::string& precision = "fp32") {
  std::filesystem::remove_all(scratch / "run");
  for (const auto& [ranks, stage] : {std::pair{3, 2}, {2, 3}, {1, 2}, {2, 0}, {3, 1}, {3, 3}}) {
    on_ranks(ranks, [&] {
      const NamedTensors model = make_model();
      Engine engine(
          model,
          config_for(stage, optimizer, precision).set("train_micro_batch_size_per_gpu", std::to_string(6 / ranks)));
      engine.load_checkpoint(scratch / "run");
      take_steps(engine, model, engine.steps() + steps_in_leg);
      engine.save_checkpoint(scratch / "run");
    });
  }
  return find_checkpoint(scratch / "run").value();
}

std::vector<Reference> follow(const ModelFormula& formula, int64_t steps = all_steps) {
  std::vector<Reference> references = references_of(make_model());
  for (int64_t step = 0; step < steps; ++step) {
    std::vector<at::Tensor> gradients(references.size());
    std::ranges::transform(references, gradients.begin(),
                           [&](const Reference& r) { return gradient_at(r.weight, step).to(at::kDouble); });
    formula(references, gradients);
  }
  return references;
}

constexpr const char* schedule_free_block =
    "{type: 'ScheduleFreeAdamW', params: {lr: 0.05, warmup_steps: 3, weight_decay: 0.2, r: 1}}";

TEST_CASE("Adafactor, schedule-free AdamW and Prodigy follow their papers across stages, ranks and resumes") {
  const Scratch scratch;
  for (const auto& [block, formula] : std::vector<std::pair<std::string, ModelFormula>>{
           {"{type: 'Adafactor', params: {eps: [null, 0.001]}}", for_each_tensor(adafactor(0.01, -0.8, 1, 0))},
           {"{type: 'Adafactor', params: {lr: 0.4, beta2_decay: -0.5, d: 1.05, weight_decay: 0.1}}",
            for_each_tensor(adafactor(0.4, -0.5, 1.05, 0.1))},
           {schedule_free_block, for_each_tensor(schedule_free(0.05, 3, 0.2))},
           {"{type: 'Prodigy', params: {d0: 1e-4, weight_decay: 0.1}}", prodigy(1e-4, 0.1, 1)},
           {"{type: 'Prodigy', params: {d0: 1e-4, slice_p: 11}}", prodigy(1e-4, 0, 11)}}) {
    CAPTURE(block);
    const CheckpointWeights saved(train_in_legs(scratch, block));
    const std::vector<Reference> start = references_of(make_model());
    for (size_t i = 0; const Reference& reference : follow(formula)) {
      const at::Tensor expected = block == schedule_free_block ? reference.slow : reference.weight;
      const double travel = largest_difference(expected, start[i].weight);
      CHECK(travel > 1e-3);
      CHECK_MESSAGE(largest_difference(saved.read(saved.entries()[i++]), expected) < 1e-6 + (5e-4 * travel),
                    reference.name);
    }
  }
}

TEST_CASE("8-bit state and stochastic rounding match one rank bit for bit across stages, ranks and resumes") {
  const Scratch scratch;
  for (const char* block :
       {"{type: 'AdamW8bit', params: {lr: 0.01}}", "{type: 'AdamW', params: {lr: 0.01, stochastic_rounding: true}}",
        "{type: 'AdamW8bit', params: {lr: 0.01, stochastic_rounding: true}}"}) {
    CAPTURE(block);
    const CheckpointWeights saved(train_in_legs(scratch, block, "bf16"));
    const NamedTensors model = make_model();
    Engine engine(model, config_for(0, block, "bf16"));
    take_steps(engine, model, all_steps);
    for (const CheckpointWeights::Entry& entry : saved.entries())
      CHECK(saved.read(entry).equal(engine.master_weight(entry.names[0])));

    const Reference adam_result = follow(for_each_tensor(adam({.lr = 0.01}, true)))[3];
    const at::Tensor error = engine.master_weight("p3") - adam_result.weight;
    CHECK(root_mean_square(error) < 0.1 * root_mean_square(adam_result.weight - references_of(make_model())[3].weight));
  }
}

TEST_CASE("schedule-free AdamW's averaged weights are evaluated and saved, and training is not affected") {
  const Scratch scratch;
  on_ranks(2, [&] {
    const std::vector<Reference> expected = follow(for_each_tensor(schedule_free(0.05, 3, 0.2)), 4);
    const NamedTensors model = make_model();
    const at::Tensor& weight = model.parameters[3].second;
    Engine engine(model, config_for(3, schedule_free_block));
    const auto error_against = [&](const at::Tensor& wanted) {
      double error = 0;
      engine.with_whole({weight}, [&] { error = largest_difference(weight, wanted); });
      return error;
    };
    const auto evaluated_error = [&](const at::Tensor& wanted) {
      return engine.evaluate(std::vector{wanted},
                             [&](const at::Tensor& /*batch*/) { return wanted.new_full({}, error_against(wanted)); });
    };
    CHECK(evaluated_error(noise({19, 40}, 7003)) == 0);
    take_steps(engine, model, 4);
    const at::Tensor training = engine.master_weight("p3");
    CHECK(largest_difference(training, expected[3].weight) < 1e-6);
    CHECK(evaluated_error(expected[3].slow) < 1e-6);
    CHECK(error_against(training) == 0);
    engine.save_weights(scratch / "weights");
    CHECK(largest_difference(SafetensorsFile(scratch / "weights").read("p3"), expected[3].slow) < 1e-6);

    engine.use_evaluation_weights(true);
    CHECK(message_of<Error>([&] { take_steps(engine, model, 5); }) == has("has its evaluation weights"));
    engine.save_checkpoint(scratch / "run");
    CHECK(error_against(expected[3].slow) < 1e-6);
    engine.load_checkpoint(scratch / "run");
    CHECK(error_against(training) == 0);
  });
}

TEST_CASE("optimizer state takes the promised bytes, and a slot with a custom size can be read back") {
  const auto bytes_of = [](const std::string& block) {
    return ResolvedConfig(config_for(2, block, "bf16"), 1).state_bytes("w", {512, 1024});
  };
  constexpr int64_t count = int64_t{512} * 1024;
  CHECK(bytes_of("{type: 'AdamW'}").sharded == 12 * count);
  CHECK(bytes_of("{type: 'AdamW8bit', params: {stochastic_rounding: true}}").sharded ==
        (2 * count) + (8 * count / 256));
  CHECK(bytes_of("{type: 'Adafactor'}").sharded == 4 * count);
  CHECK(bytes_of("{type: 'Adafactor'}").gathered == 0);
  on_ranks(3, [] {
    const NamedTensors model = make_model();
    Engine engine(model, config_for(2, "{type: 'Adafactor'}"));
    take_steps(engine, model, 1);
    const at::Tensor squares = gradient_at(model.parameters[5].second, 0).square();
    CHECK(largest_difference(engine.optimizer_state("p5", "row_var"), squares.mean(-1).flatten()) < 1e-6);
    CHECK(largest_difference(engine.optimizer_state("p5", "col_var"), squares.mean(-2).flatten()) < 1e-6);
  });
}

TEST_CASE("optimizer state that was saved with another block size is refused") {
  const Scratch scratch;
  Engine(make_model(), config_for(0, "{type: 'Prodigy', params: {slice_p: 2}}")).save_checkpoint(scratch / "run");
  for (const std::string stride : {"1", "3"}) {
    Engine engine(make_model(), config_for(0, "{type: 'Prodigy', params: {slice_p: " + stride + "}}"));
    CHECK(message_of<InputError>([&] { engine.load_checkpoint(scratch / "run"); }) == has("\"p1\""));
  }
}

}  // namespace
}  // namespace drawbar::test::shared_state_test
