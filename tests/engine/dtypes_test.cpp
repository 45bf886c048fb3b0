// Models whose parameters have several dtypes.
#include <ATen/ops/embedding.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/autograd.h>

#include "drawbar/memory.hpp"
#include "drawbar/safetensors.hpp"
#include "drawbar/world.hpp"
#include "support/check.hpp"
#include "support/models.hpp"
#include "support/scratch.hpp"

namespace drawbar::test::dtypes_test {
namespace {

using Tensors = std::vector<at::Tensor>;
using Dtypes = std::vector<at::ScalarType>;

constexpr double rate = 0.125;
constexpr const char* sgd = "gradient_clipping: 0, optimizer: {type: 'SGD', params: {lr: 0.125}}";

NamedTensors with_dtypes(const std::vector<std::vector<int64_t>>& shapes, const Dtypes& dtypes) {
  NamedTensors model = make_parameters(shapes);
  for (size_t i = 0; auto& [name, tensor] : model.parameters)
    tensor = tensor.detach().div(4).to(dtypes[i++]).requires_grad_();
  return model;
}

Tensors tensors_of(const NamedTensors& model) {
  Tensors tensors;
  for (const auto& [name, tensor] : model.parameters) tensors.push_back(tensor);
  return tensors;
}

// The parameters are a table, and then a matrix and a bias for each of two layers. Rank 1 does not use the last bias.
at::Tensor loss_of(const Tensors& parameters, const std::vector<Unit>& units, int of_rank, int step) {
  at::Tensor x = at::embedding(parameters[0], at::tensor({step, 4 + of_rank, 7}, at::kLong));
  for (const size_t layer : {0U, 1U}) {
    const auto work = [&](const Tensors& inputs) {
      const at::Tensor& matrix = parameters[1 + (2 * layer)];
      const at::Tensor y = inputs[0].to(matrix.dtype()).mm(matrix).to(at::kFloat);
      return Tensors{(layer == 1 && of_rank == 1 ? y : y.add(parameters[2 + (2 * layer)])).tanh()};
    };
    x = (units.empty() ? work({x}) : units[layer].run(work, {x}))[0];
  }
  return x.to(at::kFloat).square().sum();
}

// Plain autograd for both ranks, with the gradients added up in each parameter's dtype, and SGD on fp32 masters.
void step_by_hand(const Tensors& masters, const Dtypes& dtypes, int step) {
  Tensors parameters;
  for (size_t i = 0; i < masters.size(); ++i)
    parameters.push_back(masters[i].to(dtypes[i], false, true).requires_grad_());
  const auto gradients_of = [&](int of_rank) {
    return torch::autograd::grad({loss_of(parameters, {}, of_rank, step).div(2)}, parameters, {}, false, false, true);
  };
  const Tensors first = gradients_of(0);
  const Tensors second = gradients_of(1);
  for (size_t i = 0; i < masters.size(); ++i)
    masters[i].sub_((second[i].defined() ? first[i].add(second[i]) : first[i]).to(at::kFloat), rate);
}

void check_against_autograd(const Config& config, const Dtypes& given, const Dtypes& expected,
                            bool is_external = false) {
  NamedTensors model = with_dtypes({{8, 24}, {24, 24}, {24}, {24, 24}, {24}}, given);
  const Tensors parameters = tensors_of(model);
  model.units = {Unit({parameters[1], parameters[2]}), Unit({parameters[3], parameters[4]})};
  model.tables = {{parameters[0]}};
  Tensors masters;
  for (size_t i = 0; i < given.size(); ++i)
    masters.push_back(parameters[i].detach().to(expected[i]).to(at::kFloat, false, true));
  EngineOptions options;
  if (is_external) {
    const auto step = [&] {
      for (const at::Tensor& parameter : parameters) {
        if (parameter.grad().defined()) parameter.detach().sub_(parameter.grad(), rate);
      }
    };
    options.groups = {{.parameters = parameters}};
    options.external_optimizer = {step, false};
  }
  Engine engine(model, config, options);
  for (int step = 0; step < 3; ++step) {
    engine.backward(loss_of(parameters, model.units, rank(), step));
    engine.step();
    step_by_hand(masters, expected, step);
  }
  for (size_t i = 0; i < given.size(); ++i) {
    CAPTURE(i);
    const at::Tensor master = engine.master_weight(model.parameters[i].first);
    CHECK(parameters[i].scalar_type() == expected[i]);
    CHECK(largest_difference(master, masters[i]) < 1e-6);
    engine.with_whole({parameters[i]}, [&] { CHECK(parameters[i].equal(master.to(expected[i]))); });
  }
}

TEST_CASE(
    "a model of mixed dtypes trains as under plain autograd, at each stage and with a parameter unused on a rank") {
  on_ranks(2, [] {
    const Dtypes given{at::kBFloat16, at::kBFloat16, at::kFloat, at::kHalf, at::kFloat};
    for (int stage = 0; stage < stage_count; ++stage) {
      CAPTURE(stage);
      check_against_autograd(config_with(stage, sgd), given, given);
      check_against_autograd(config_with(stage, sgd).set("bf16.enabled", "true"), given,
                             {at::kBFloat16, at::kBFloat16, at::kFloat, at::kBFloat16, at::kFloat});
    }
  });
}

TEST_CASE("mixed dtypes work with NVMe, sparse gradients and an external optimizer") {
  const Scratch scratch;
  on_ranks(2, [&] {
    const Dtypes dtypes{at::kBFloat16, at::kFloat, at::kBFloat16, at::kBFloat16, at::kFloat};
    const std::string nvme = "{device: 'nvme', nvme_path: '" + scratch.path().string() + "'}";
    check_against_autograd(config_with(3, sgd)
                               .set("zero_optimization.offload_param", nvme)
                               .set("zero_optimization.offload_optimizer", nvme),
                           dtypes, dtypes);
    check_against_autograd(config_with(2, sgd).set("sparse_gradients", "true"), dtypes, dtypes);
    for (int stage = 0; stage < stage_count; ++stage)
      check_against_autograd(config_with(stage, "gradient_clipping: 0"), dtypes, dtypes, true);
  });
}

TEST_CASE("an fp64 model keeps its dtype, and is updated in fp32") {
  on_ranks(2, [] {
    const Dtypes dtypes(5, at::kDouble);
    for (const int stage : {0, 3})
      check_against_autograd(config_with(stage, sgd).set("sparse_gradients", "true"), dtypes, dtypes);
  });
}

TEST_CASE("Muon updates each matrix of a mixed model as it does in a model of that dtype alone") {
  on_ranks(3, [] {
    const auto masters_after_steps = [](int stage, const Dtypes& dtypes) {
      const NamedTensors model = with_dtypes({{20, 30}, {30, 20}}, dtypes);
      Engine engine(model, config_with(stage, "gradient_clipping: 0, optimizer: {type: 'Muon', params: {lr: 0.1}}"));
      for (int step = 0; step < 2; ++step) {
        engine.backward(loss_with_gradients(
            model, [&](size_t i) { return summable(model.parameters[i].second.sizes(), step + rank()); }));
        engine.step();
      }
      return Tensors{engine.master_weight("p0"), engine.master_weight("p1")};
    };
    const Tensors mixed = masters_after_steps(2, {at::kBFloat16, at::kFloat});
    CHECK(mixed[0].equal(masters_after_steps(0, {at::kBFloat16, at::kBFloat16})[0]));
    CHECK(mixed[1].equal(masters_after_steps(0, {at::kFloat, at::kFloat})[1]));
  });
}

TEST_CASE("a bf16 parameter under the fp32 precision sums its micro-batches in fp32, unless told otherwise") {
  const auto summed = [](int micro_batches, const std::string& more) {
    const NamedTensors model = with_dtypes({{3}}, {at::kBFloat16});
    Engine engine(model, config_with(1, sgd + more)
                             .set("communication_data_type", "fp32")
                             .set("gradient_accumulation_steps", std::to_string(micro_batches)));
    CHECK(engine.compute_type() == at::kBFloat16);
    CHECK(engine.precision_type() == at::kFloat);
    for (int i = 0; i < micro_batches; ++i) {
      engine.backward(model.parameters[0].second.mul(i == 0 ? 1024 : 1).sum());
      if (i + 1 < micro_batches) engine.step();
    }
    return engine.gradient("p0")[0].item<double>() * micro_batches;
  };
  CHECK(summed(2, "") == 1025);
  CHECK(summed(2, ", data_types: {grad_accum_dtype: 'bf16'}") == 1024);
  CHECK(summed(32, "") == 1055);
}

TEST_CASE("a bf16 parameter beside an fp32 one takes two bytes for its weight and two for its gradient") {
  constexpr int64_t count = int64_t{1} << 22;
  const Config config = config_with(2, sgd).set("bf16.enabled", "true");
  const Engine warms_up(make_parameters({{3}}), config);
  const double before = heap_megabytes();
  const NamedTensors model = with_dtypes({{count}, {3}}, {at::kBFloat16, at::kFloat});
  const Engine engine(model, config);
  CHECK(heap_megabytes() - before == near(4 * (2 + 2 + 4), 0.1));

  const MemoryEstimate estimate =
      estimate_memory(ResolvedConfig(config, 1), {{.name = "a", .shape = {count}, .type = at::kBFloat16},
                                                  {.name = "b", .shape = {3}},
                                                  {.name = "c", .shape = {5}, .is_frozen = true, .type = at::kByte}});
  CHECK(estimate.weights == (2 * count) + (int64_t{4} * 3) + 5);
  CHECK(estimate.optimizer == 4 * count);
}

// Each holds all 256 byte values, so also some that read as NaN.
NamedTensors with_packed_weights(int64_t seed) {
  NamedTensors model = make_parameters({{5}});
  for (const at::ScalarType dtype : {at::kFloat8_e4m3fn, at::kFloat8_e5m2, at::kByte, at::kBFloat16, at::kFloat}) {
    const at::Tensor bytes = noise({4096}, seed).argsort().to(at::kByte);
    model.parameters.emplace_back(c10::toString(dtype), bytes.view(dtype));
    if (c10::elementSize(dtype) > 1) model.packed.push_back(model.parameters.back().second);
  }
  model.units = {Unit(tensors_of(model))};
  return model;
}

TEST_CASE("frozen float8, integer and packed weights keep their bytes, also through checkpoints and weight files") {
  const Scratch scratch;
  on_ranks(2, [&] {
    const NamedTensors original = with_packed_weights(1);
    const auto check_bytes = [&](const std::function<at::Tensor(size_t)>& values_of) {
      for (size_t i = 1; i < original.parameters.size(); ++i) {
        CHECK(values_of(i).dtype() == original.parameters[i].second.dtype());
        CHECK(values_of(i).view(at::kByte).equal(original.parameters[i].second.view(at::kByte)));
      }
    };
    for (const auto& [precision, dtype] :
         {std::pair("fp32", at::kFloat), {"bf16", at::kBFloat16}, {"fp16", at::kHalf}}) {
      const Config config = config_with(3, sgd).set("precision.type", precision);
      const NamedTensors model = with_packed_weights(1 + rank());
      Engine engine(model, config);
      CHECK(model.parameters[0].second.scalar_type() == dtype);
      check_bytes([&](size_t i) { return model.parameters[i].second; });
      engine.save_checkpoint(scratch / precision);
      engine.save_weights(scratch / "weights");
      check_bytes([&](size_t i) { return SafetensorsFile(scratch / "weights").read(model.parameters[i].first); });

      const NamedTensors other = with_packed_weights(7);
      Engine resumed(other, config);
      resumed.load_checkpoint(scratch / precision);
      check_bytes([&](size_t i) { return other.parameters[i].second; });
    }
  });
}

}  // namespace
}  // namespace drawbar::test::dtypes_test
