// Compares the engine on a GPU with the engine on the CPU.
#include <c10/core/DeviceGuard.h>
#include <torch/nn/modules/embedding.h>
#include <torch/optim/rmsprop.h>

#include <thread>

#include "drawbar/nn/embedding_bag_1d.hpp"
#include "drawbar/util/log.hpp"
#include "drawbar/world.hpp"
#include "gpu/gpu.hpp"
#include "support/models.hpp"

namespace drawbar::test {
namespace {

using Tensors = std::vector<at::Tensor>;

struct Setup {
  std::string optimizer = "fused_adam";
  std::string precision = "bf16";
  int stage = 2;
  bool offloads = false;
  std::string transport = "shm";

  Config on(const std::string& device) const {
    Config config = config_with(stage, "gradient_accumulation_steps: 2, gradient_clipping: 5");
    config.set("plugin_paths", "[\"" + kernel_folder() + "\", \"" + (build_folder() / "examples").string() + "\"]");
    config.set("device", device)
        .set("optimizer.type", optimizer)
        .set("optimizer.params.lr", "0.01")
        .set("precision.type", precision);
    config.set("communication.type", device == "cpu" ? "shm" : transport)
        .set("zero_optimization.reduce_bucket_size", "9000");
    if (precision == "fp16") config.set("precision.params.initial_scale_power", "4");
    if (optimizer == "prodigy") config.set("optimizer.params.d0", "0.1");
    if (optimizer == "sgd") config.set("optimizer.params.momentum", "0.9");
    return offloads ? config.set("zero_optimization.offload_optimizer.device", "cpu") : config;
  }

  std::string name() const {
    return optimizer + ", " + precision + ", stage " + std::to_string(stage) + (offloads ? ", offload, " : ", ") +
           transport;
  }
};

NamedTensors make_model() {
  NamedTensors model = make_parameters({{101, 97}, {5}, {33, 3}});
  for (const auto& named : model.parameters) model.units.emplace_back(Tensors{named.second});
  return model;
}

// Gradients that are exact in every type, so that the devices can differ only in the engine's own work.
Tensors gradients_for(const Engine& engine, const NamedTensors& model, int64_t seed) {
  Tensors gradients;
  for (const auto& named : model.parameters)
    gradients.push_back(engine.prepare(summable(named.second.sizes(), seed + rank() + (100 * std::ssize(gradients)))));
  return gradients;
}

void feed(Engine& engine, const NamedTensors& model, const Tensors& gradients) {
  Tensors terms;
  for (size_t i = 0; i < gradients.size(); ++i) {
    const auto term = [&](const Tensors& /*none*/) {
      return Tensors{model.parameters[i].second.mul(gradients[i]).sum(at::kFloat)};
    };
    terms.push_back(model.units[i].run(term, {})[0]);
  }
  engine.backward(at::stack(terms).sum());
  engine.step();
}

void take_steps(Engine& engine, const NamedTensors& model, int64_t last) {
  for (int64_t micro_batch = 2 * engine.steps(); engine.steps() < last; ++micro_batch)
    feed(engine, model, gradients_for(engine, model, 10 * micro_batch));
}

// Returns the gradient norm and the master weights. Checks that the model's weights are the masters, rounded.
Tensors outcome_of(Engine& engine, const NamedTensors& model, at::ScalarType weight_type) {
  Tensors all{at::scalar_tensor(engine.gradient_norm() / 100)};
  for (const auto& named : model.parameters) {
    all.push_back(engine.master_weight(named.first).cpu());
    engine.with_whole({named.second}, [&] {
      CHECK(named.second.device() == engine.device());
      CHECK(largest_difference(named.second.cpu(), all.back().to(weight_type)) == 0);
    });
  }
  return all;
}

void check_close(const Tensors& actual, const Tensors& expected, double tolerance = 2e-6) {
  REQUIRE(actual.size() == expected.size());
  for (size_t i = 0; i < actual.size(); ++i) CHECK(largest_difference(actual[i].cpu(), expected[i].cpu()) < tolerance);
}

void compare_devices(const Setup& setup) {
  INFO(setup.name());
  const auto run = [&](const std::string& device) {
    const NamedTensors model = make_model();
    Engine engine(model, setup.on(device));
    CHECK(engine.device().is_cuda() == (device == "cuda"));
    take_steps(engine, model, 3);
    const at::ScalarType half = setup.precision == "bf16" ? at::kBFloat16 : at::kHalf;
    return outcome_of(engine, model, setup.precision == "fp32" ? at::kFloat : half);
  };
  const Tensors expected = run("cpu");
  CHECK(largest_difference(expected[1], make_model().parameters[0].second) > 1e-5);
  check_close(run("cuda"), expected);
}

Tensors train_table(const Setup& setup, const std::string& device, torch::nn::EmbeddingBagMode mode, bool is_cut) {
  const auto options = torch::nn::EmbeddingBagOptions(40, 5).mode(mode).sparse(true)._weight(noise({40, 5}, 1));
  const ModelParallel layout(is_cut ? world_size() : 1);
  const Config config = setup.on(device);
  nn::EmbeddingBag1D table(options, config, layout);
  Engine engine(table, config, {.model_parallel = layout});
  Tensors outputs;
  for (int64_t micro_batch = 0; engine.steps() < 3; ++micro_batch) {
    const int64_t seed = (10 * micro_batch) + layout.data_rank();
    const at::Tensor indices = engine.prepare(noise({3, 4}, seed).mul(100).abs().to(at::kLong).remainder(40));
    const at::Tensor weights =
        mode.index() == 0 ? engine.prepare(summable({3, 4}, seed)).requires_grad_() : at::Tensor();
    const at::Tensor output = table(indices, at::Tensor(), weights);
    engine.backward(output.mul(engine.prepare(summable({3, 5}, seed))).sum());
    engine.step();
    outputs.insert(outputs.end(), {output.detach(), weights.defined() ? weights.grad() : output.detach()});
  }
  outputs.push_back(engine.master_weight("weight"));
  return outputs;
}

TEST_SUITE("engine" * doctest::skip(gpus() == 0)) {
  TEST_CASE("on a GPU, each optimizer gives the CPU's weights, in each precision and at each ZeRO stage") {
    on_ranks(1, [] {
      for (const char* optimizer : {"fused_adam", "lamb", "sgd", "lion", "adagrad", "torch_adamw", "cpu_adam", "muon",
                                    "example", "adamw8bit", "adafactor", "prodigy"}) {
        for (const char* precision : {"fp32", "bf16", "fp16"}) {
          for (int stage = 0; stage < stage_count; ++stage)
            compare_devices({optimizer, precision, stage, false, "nccl"});
        }
      }
    });
  }

  TEST_CASE("two GPU ranks give the CPU's weights, with and without offload") {
    for (const std::string& transport : transports()) {
      on_ranks(2, [&] {
        for (const char* optimizer : {"fused_adam", "lamb", "muon"}) {
          for (int run = 0; run < 2 * stage_count; ++run)
            compare_devices({optimizer, run % 3 == 0 ? "fp32" : "bf16", run / 2, run % 2 == 1, transport});
        }
      });
    }
  }

  // The simulated GPU cannot run the real plugins' kernels, so there these are the paths of a build without nvcc.
  TEST_CASE("the shipped Adam gives the CPU's weights with each of its options, also with the weights offloaded") {
    on_ranks(1, [] {
      for (const auto& [key, value] : {std::pair("optimizer.params.adam_w_mode", "false"),
                                       {"optimizer.params.bias_correction", "false"},
                                       {"zero_optimization.offload_param.device", "cpu"}}) {
        for (const char* precision : {"fp32", "bf16"}) {
          INFO(std::string(key), ", ", std::string(precision));
          const auto run = [&](const std::string& device) {
            Config config = Setup{.precision = precision, .stage = 3}.on(device);
            config.set("plugin_paths", "[]").set("optimizer.params.weight_decay", "0.1").set(key, value);
            const NamedTensors model = make_model();
            Engine engine(model, config);
            take_steps(engine, model, 3);
            return outcome_of(engine, model, precision == std::string("fp32") ? at::kFloat : at::kBFloat16);
          };
          // A wrong update would fail the check at start-up, and the CPU would then give the right one.
          std::string messages;
          util::set_log_sink([&](std::string_view line) { messages += line; });
          check_close(run("cuda"), run("cpu"));
          util::set_log_sink({});
          CHECK(count_of("cannot use this GPU", messages) == 0);
        }
      }
    });
  }

  TEST_CASE("a rank keeps the GPU that its program has chosen" * doctest::skip(gpus() < 2)) {
    on_ranks(1, [] {
      const c10::DeviceGuard second(at::Device(at::kCUDA, 1));
      CHECK(Engine(make_model(), Setup().on("cuda")).device().index() == 1);
    });
  }

  TEST_CASE("an overflow on one of two GPU ranks skips the step on both") {
    on_ranks(2, [] {
      const NamedTensors model = make_model();
      Engine engine(model, Setup{.precision = "fp16"}.on("cuda"));
      const Tensors before = outcome_of(engine, model, at::kHalf);
      const Tensors gradients = gradients_for(engine, model, 0);
      if (rank() == 1) gradients[2][32][2].fill_(HUGE_VAL);
      for (int micro_batch = 0; micro_batch < 2; ++micro_batch) feed(engine, model, gradients);
      CHECK(engine.was_step_skipped());
      CHECK(engine.master_weight("p0").cpu().equal(before[1]));
    });
  }

  TEST_CASE("backward and step synchronize with the GPU only once" * doctest::skip(host_waits == nullptr)) {
    on_ranks(2, [] {
      for (const char* optimizer : {"fused_adam", "lamb", "sgd", "lion", "adagrad"}) {
        for (int stage = 0; stage < stage_count; ++stage) {
          const NamedTensors model = make_model();
          Engine engine(model, Setup{optimizer, "bf16", stage, false, "nccl"}.on("cuda"));
          const Tensors gradients = gradients_for(engine, model, 0);
          const long before = host_waits();
          while (engine.steps() < 2) feed(engine, model, gradients);
          CHECK_MESSAGE(host_waits() - before == 2, optimizer, " at stage ", stage);
        }
      }
    });
  }

  TEST_CASE("a batch is copied to the GPU without a synchronization") {
    on_ranks(1, [] {
      const Engine engine(make_model(), Setup{.precision = "fp32"}.on("cuda"));
      const at::Tensor batch = noise({5'000'001}, 1);  // too large for one staged copy
      const long before = host_waits != nullptr ? host_waits() : 0;
      const at::Tensor moved = engine.prepare(batch);
      CHECK((host_waits == nullptr || host_waits() == before));
      CHECK(moved.cpu().equal(batch));
    });
  }

  TEST_CASE("a write through data() is detected without a second synchronization, also with offload") {
    on_ranks(1, [] {
      for (const bool offloads : {false, true}) {
        const auto run = [&](const std::string& device) {
          const NamedTensors model = make_model();
          Engine engine(model, Setup{.offloads = offloads}.on(device));
          take_steps(engine, model, 1);
          model.parameters[2].second.data().neg_();
          take_steps(engine, model, 2);
          const Tensors gradients = gradients_for(engine, model, 0);
          const long before = host_waits != nullptr ? host_waits() : 0;
          while (engine.steps() < 3) feed(engine, model, gradients);
          if (host_waits != nullptr && device == "cuda") CHECK(host_waits() - before == (offloads ? 2 : 1));
          return outcome_of(engine, model, at::kBFloat16);
        };
        check_close(run("cuda"), run("cpu"));
      }
    });
  }

  TEST_CASE("ZeRO-3 launches collectives in the same order on ranks whose gradients differ or arrive late") {
    for (const std::string& transport : transports()) {
      on_ranks(2, [&] {
        const auto run = [&](const std::string& device) {
          NamedTensors model = make_parameters({{50}, {50}, {50}, {50}, {50}, {50}});
          const auto weight = [&](size_t index) { return model.parameters[index].second; };
          for (size_t i = 0; i < 6; i += 2) model.units.emplace_back(Tensors{weight(i), weight(i + 1)});
          Engine engine(model, Setup{"sgd", "fp32", 3, false, transport}.on(device));
          while (engine.steps() < 2) {
            Tensors x{engine.prepare(summable({50}, rank()))};
            // The last unit's first call has its gradients ready only after the units between.
            for (const size_t unit : std::array<size_t, 4>{2, 0, 1, 2}) {
              const auto layer = [&](const Tensors& in) {
                const at::Tensor scaled = in[0].mul(weight(2 * unit)).tanh();
                return Tensors{rank() == 0 ? scaled.add(weight((2 * unit) + 1)) : scaled};
              };
              x = model.units[unit].run(layer, x);
            }
            engine.backward(x[0].sum());
            engine.step();
          }
          return outcome_of(engine, model, at::kFloat);
        };
        check_close(run("cuda"), run("cpu"), 1e-5);
        if (nccl_launches == nullptr || transport != "nccl") return;
        std::vector<long> launches;
        nccl_launches(launches);
        const at::Tensor own = at::tensor(launches, at::kLong);
        const at::Tensor first = own.clone();
        Engine(make_model(), Setup().on("cpu")).world().broadcast(first, 0);
        CHECK(own.equal(first));
      });
    }
  }

  TEST_CASE("few buckets are in flight on a GPU, and ZeRO-3 prefetches a large unit" *
            doctest::skip(peak_bytes == nullptr)) {
    on_ranks(2, [] {
      constexpr int64_t count = 8000;
      constexpr long bytes = 4 * count;
      NamedTensors model = make_parameters(std::vector<std::vector<int64_t>>(24, {count}));
      for (const auto& named : model.parameters) model.units.emplace_back(Tensors{named.second});
      Config config = Setup{"sgd", "fp32", 3, false, "nccl"}.on("cuda");
      Engine engine(model, config.set("zero_optimization.stage3_prefetch_bucket_size", "10"));
      const Tensors gradients = gradients_for(engine, model, 0);
      feed(engine, model, gradients);
      peak_bytes();
      // While rank 1 sleeps, rank 0's reductions cannot finish.
      if (rank() == 1) std::this_thread::sleep_for(std::chrono::milliseconds(100));
      feed(engine, model, gradients);
      CHECK(peak_bytes() < 12 * bytes);
      for (const size_t unit : std::array<size_t, 2>{0, 1})
        model.units[unit].run([](const Tensors& none) { return none; }, {});
      CHECK(peak_bytes() >= bytes);
    });
  }

  TEST_CASE("a checkpoint resumes from a GPU to offload, to the CPU and back") {
    const Scratch scratch;
    on_ranks(2, [&] {
      const auto run = [&](const Setup& setup, const std::string& device, int64_t last, const char* folder) {
        const NamedTensors model = make_model();
        Engine engine(model, setup.on(device));
        engine.load_checkpoint(scratch / folder);
        take_steps(engine, model, last);
        engine.save_checkpoint(scratch / folder);
        return outcome_of(engine, model, at::kBFloat16);
      };
      run({.stage = 3}, "cuda", 1, "run");
      run({.optimizer = "cpu_adam", .offloads = true}, "cuda", 2, "run");
      run({.stage = 0}, "cpu", 3, "run");
      check_close(run({.stage = 1}, "cuda", 4, "run"), run({}, "cpu", 4, "unbroken"));
    });
  }

  TEST_CASE("on a GPU, offload to NVMe and sharded frozen weights give the CPU's results") {
    const Scratch scratch;
    for (const std::string& transport : transports()) {
      on_ranks(2, [&] {
        for (const auto& [stage, what] : {std::pair(2, "optimizer"), {3, "optimizer"}, {3, "param"}, {3, ""}}) {
          const Setup setup{.stage = stage, .transport = transport};
          INFO(setup.name(), ", ", std::string(what));
          const auto run = [&](const std::string& device) {
            Config config = setup.on(device);
            if (device == "cuda" && *what != '\0') {
              config.set(std::string("zero_optimization.offload_") + what,
                         "{device: 'nvme', nvme_path: '" + scratch.path().string() + "'}");
            }
            const NamedTensors model = make_model();
            model.parameters[2].second.set_requires_grad(false);
            Engine engine(model, config);
            take_steps(engine, model, 2);
            Tensors all;
            engine.for_each_weight([&](const auto& /*names*/, const at::Tensor& values) { all.push_back(values); });
            return all;
          };
          check_close(run("cuda"), run("cpu"));
        }
      });
    }
  }

  TEST_CASE("on a GPU, sparse gradients and a column-sharded embedding give the CPU's results") {
    for (const std::string& transport : transports()) {
      on_ranks(2, [&] {
        for (const char* optimizer : {"sparse_adam", "sgd"}) {
          for (size_t run = 0; run < 6; ++run) {
            const Setup setup{optimizer, "fp32", 2, false, transport};
            const auto mode =
                std::array<torch::nn::EmbeddingBagMode, 3>{torch::kSum, torch::kMean, torch::kMax}.at(run / 2);
            INFO(setup.name(), ", run ", run);
            check_close(train_table(setup, "cuda", mode, run % 2 == 1), train_table(setup, "cpu", mode, run % 2 == 1),
                        1e-5);
          }
        }
      });
    }
  }

  TEST_CASE("the program's own torch optimizer runs on the GPU") {
    on_ranks(1, [] {
      const auto run = [](const std::string& device) {
        const NamedTensors model = make_model();
        Tensors parameters;
        for (const auto& named : model.parameters) parameters.push_back(named.second);
        Engine engine(model, Setup{.stage = 0}.on(device),
                      {.groups = {{.client = std::make_shared<torch::optim::RMSprop>(parameters)}}});
        take_steps(engine, model, 2);
        return outcome_of(engine, model, at::kBFloat16);
      };
      check_close(run("cuda"), run("cpu"));
    });
  }

  TEST_CASE("a recomputed unit replays the GPU's dropout") {
    on_ranks(1, [] {
      NamedTensors model = make_parameters({{1000}});
      const at::Tensor weight = model.parameters[0].second;
      model.units.emplace_back(Tensors{weight}, Recompute::always);
      const Engine engine(model, Setup{.precision = "fp32"}.on("cuda"));
      const at::Tensor output =
          model.units[0].run([&](const Tensors& /*none*/) { return Tensors{at::dropout(weight, 0.5, true)}; }, {})[0];
      output.sum().backward();
      CHECK(output.eq(0).any().item<bool>());
      CHECK(weight.grad().eq(0).equal(output.eq(0)));
    });
  }

  TEST_CASE("a CPU-only layer plugin gets copies of GPU tensors") {
    on_ranks(1, [] {
      const Layer layer(Setup().on("cuda"), "example");
      const auto run = [&](at::Device device) {
        const Tensors inputs{noise({4, 3}, 1).to(device).requires_grad_()};
        const at::Tensor output = layer.apply("swish", inputs)[0];
        output.sum().backward();
        CHECK(output.device() == device);
        return Tensors{output, inputs[0].grad()};
      };
      check_close(run({at::kCUDA, 0}), run(at::kCPU));
    });
  }
}

// NCCL tells hosts apart by NCCL_HOSTID, so setting it lets two ranks share one GPU and connect over loopback.
TEST_SUITE("nccl" * doctest::skip(gpus() == 0)) {
  TEST_CASE("two ranks get the CPU's weights through NCCL, also on one GPU") {
    on_ranks(2, [] {
      if (gpus() == 1) setenv("NCCL_HOSTID", ("host-" + std::to_string(rank())).c_str(), 1);
      setenv("NCCL_SOCKET_IFNAME", "lo", 1);
      for (int run = 0; run < 2 * stage_count; ++run)
        compare_devices({"fused_adam", "fp32", run / 2, run % 2 == 1, "nccl"});
    });
  }
}

TEST_SUITE("kernels" * doctest::skip(gpus() == 0)) {
  TEST_CASE("each kernel gives the CPU's weights, in a run that is short enough for compute-sanitizer") {
    on_ranks(1, [] {
      for (const char* optimizer : {"fused_adam", "lamb", "sgd", "lion", "adagrad", "adamw8bit"})
        compare_devices({optimizer, "bf16", 2, false, "shm"});
    });
  }
}

}  // namespace
}  // namespace drawbar::test
