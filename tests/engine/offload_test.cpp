// Offload to NVMe. The expected values are those of the same run in memory.
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>
#include <sys/resource.h>

#include <csignal>
#include <random>

#include "drawbar/memory.hpp"
#include "drawbar/world.hpp"
#include "offload/nvme.hpp"
#include "support/check.hpp"
#include "support/models.hpp"
#include "support/scratch.hpp"

namespace drawbar::test::offload_test {
namespace {

namespace fs = std::filesystem;
using Shapes = std::vector<std::vector<int64_t>>;

constexpr const char* adam = "optimizer: {type: 'AdamW', params: {lr: 0.01}}";
constexpr const char* bf16 = "{type: 'bf16', params: {compute: 'native'}}";

Config with_nvme(Config config, const fs::path& folder, const std::vector<std::string>& what = {"optimizer", "param"}) {
  for (const std::string& one : what)
    config.set("zero_optimization.offload_" + one, "{device: 'nvme', nvme_path: '" + folder.string() + "'}");
  return config;
}

// Each parameter is a unit, and its gradient depends on its values.
struct Trial {
  explicit Trial(const Config& config, const Shapes& shapes = {{37, 41}, {1}, {3, 2003}, {129}})
      : model(with_units(make_parameters(shapes))), engine(model, config) {}

  static NamedTensors with_units(NamedTensors model) {
    for (const auto& named : model.parameters) model.units.emplace_back(Unit::Tensors{named.second});
    return model;
  }

  void backward(int64_t seed) {
    at::Tensor loss = at::zeros({});
    for (size_t i = 0; i < model.units.size(); ++i) {
      const at::Tensor& weight = model.parameters[i].second;
      const auto term = [&](const Unit::Tensors& /*none*/) {
        return Unit::Tensors{weight.sub(noise(weight.sizes(), (7 * seed) + rank())).square().mean()};
      };
      loss = loss.add(model.units[i].run(term, {})[0]);
    }
    engine.backward(loss);
  }

  void train_to(int64_t step) {
    for (int64_t micro_batch = 0; engine.steps() < step; ++micro_batch) {
      backward((engine.steps() * 10) + (micro_batch % engine.accumulation_steps()));
      engine.step();
    }
  }

  // Returns the masters, the weights, and the evaluation weights.
  at::Tensor outcome() {
    std::vector<at::Tensor> all;
    for (const auto& named : model.parameters) {
      all.push_back(engine.master_weight(named.first).flatten());
      engine.with_whole({named.second}, [&] { all.push_back(named.second.flatten().clone()); });
    }
    engine.for_each_weight([&](const auto& /*names*/, const at::Tensor& values) { all.push_back(values.flatten()); });
    return at::cat(all);
  }

  NamedTensors model;
  Engine engine;
};

// This process's open files in that folder, as paths that still lead to them.
std::vector<fs::path> open_files_in(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const fs::directory_entry& entry : fs::directory_iterator("/proc/self/fd")) {
    if (std::error_code gone; fs::read_symlink(entry, gone).parent_path() == fs::canonical(folder))
      files.push_back(entry);
  }
  return files;
}

TEST_CASE("random ranges of a tensor on NVMe are read and written like those of a tensor in memory") {
  const Scratch scratch;
  on_ranks(1, [&] {
    const auto disk = std::make_shared<offload::Nvme>(config::NvmePath{scratch.path(), "", 1 << 16, 3});
    std::mt19937 random(1);  // NOLINT(*-random-generator-seed, cert-*): the test is repeatable
    const auto below = [&](int64_t end) { return std::uniform_int_distribution<int64_t>(0, end - 1)(random); };
    for (const int64_t count : {1, 1024, 5000, 5000, 100'003, 12'000'001}) {
      const at::Tensor stored = disk->zeros(count, at::kInt);
      const at::Tensor expected = at::zeros({count}, at::kInt);
      for (int round = 0; round < (count < 1'000'000 ? 20 : 2); ++round) {
        // Neighbouring ranges share disk blocks, and are written at the same time.
        std::vector<tensor::Job> jobs;
        std::vector<at::Tensor> changes;
        for (int64_t first = below(count) / 8, length = 0; first < count; first += length + below(3)) {
          length = std::min(count - first, 1 + below(round % 2 == 0 ? 1 + (count / 20) : 1 + (count / 3)));
          jobs.push_back({{stored.narrow(0, first, length), true, true}});
          changes.push_back(at::arange(length, at::kInt).add(round));
          expected.narrow(0, first, length).add_(changes.back());
        }
        tensor::run_jobs(jobs, [&](size_t job, const auto& values) {
          for (const auto& tensors : values) tensors[0].add_(changes[job++]);
        });
        REQUIRE(tensor::in_memory(stored).equal(expected));
      }
    }
  });
}

TEST_CASE("every optimizer gives the same bits on NVMe as in memory") {
  const Scratch scratch;
  on_ranks(2, [&] {
    int run = 0;
    for (const std::string optimizer : {"{type: 'AdamW'}", "{type: 'AdamW8bit', params: {stochastic_rounding: true}}",
                                        "{type: 'Lamb'}", "{type: 'Muon'}", "{type: 'Adafactor'}", "{type: 'Prodigy'}",
                                        "{type: 'ScheduleFreeAdamW'}", "{type: 'torch_adamw'}", "{type: 'example'}"}) {
      for (const std::string precision : {"{}", bf16, "{type: 'fp16', params: {loss_scale: 8, compute: 'fp32'}}"}) {
        // The cases cycle through stage 3 with each offload and with both, and through the other stages.
        const int turn = precision == bf16 ? 0 : 1 + (run++ % 5);
        INFO(optimizer, ", ", precision, ", turn ", turn);
        const Config config = config_with(std::min(3, 5 - turn), "gradient_accumulation_steps: 2")
                                  .set("optimizer", optimizer)
                                  .set("precision", precision)
                                  .set("plugin_paths", (build_folder() / "examples").string());
        Trial in_memory(config);
        Trial offloaded(turn == 0 ? with_nvme(config, scratch.path())
                                  : with_nvme(config, scratch.path(), {turn == 1 ? "param" : "optimizer"}));
        for (Trial* trial : {&in_memory, &offloaded}) trial->train_to(3);
        CHECK(offloaded.outcome().equal(in_memory.outcome()));
        CHECK(offloaded.engine.gradient_norm() == in_memory.engine.gradient_norm());
        CHECK(fs::file_size(open_files_in(scratch.path()).at(0)) > 0);
      }
    }
  });
}

TEST_CASE("weight edits, extra backward passes and resumes work with the optimizer state on NVMe") {
  const Scratch scratch;
  on_ranks(3, [&] {
    for (const int stage : {2, 3}) {
      const Config plain = config_with(stage, adam).set("precision", bf16);
      const auto outcome_of = [&](const Config& before, const Config& after, const std::string& name) {
        const fs::path run = scratch / (name + std::to_string(stage));
        Trial first(before);
        first.train_to(1);
        const at::Tensor& weight = first.model.parameters[2].second;
        first.model.units[2].run([&](const auto& none) { return weight.variable_data()[1].fill_(0.5), none; }, {});
        first.backward(1);
        first.backward(2);
        first.engine.set_gradient(first.model.parameters[0].second, first.engine.gradient("p0").neg());
        first.engine.step();
        first.engine.set_optimizer_state(weight, "exp_avg", first.engine.optimizer_state("p2", "exp_avg").mul(2));
        first.engine.save_checkpoint(run);
        Trial second(after);
        second.engine.load_checkpoint(run);
        second.train_to(4);
        CHECK(second.engine.master_weight("p2")[1].sub(0.5).abs().max().item<double>() < 0.05);
        return second.outcome();
      };
      const Config nvme = with_nvme(plain, scratch / ("disk" + std::to_string(rank())));
      const at::Tensor expected = outcome_of(plain, plain, "plain");
      CHECK(outcome_of(nvme, plain, "from").equal(expected));
      CHECK(outcome_of(plain, nvme, "to").equal(expected));
    }
  });
}

TEST_CASE("offloaded state lies in unnamed private files, not in memory, and is as large as the estimate says") {
  const Scratch scratch;
  on_ranks(2, [&] {
    const Config config = with_nvme(config_with(3, adam).set("precision", bf16), scratch / "new/folder");
    const double before = heap_megabytes();
    Trial trial(config, Shapes(8, {1 << 19}));
    trial.train_to(1);
    // Half of the model at 16 bytes an element is 32 MiB.
    CHECK(heap_megabytes() - before < 4);
    CHECK(fs::is_empty(scratch / "new/folder"));
    uintmax_t bytes = 0;
    for (const fs::path& file : open_files_in(scratch / "new/folder")) {
      CHECK(fs::status(file).permissions() == (fs::perms::owner_read | fs::perms::owner_write));
      bytes += fs::file_size(file);
    }
    CHECK(bytes == 32 << 20);
    const std::vector<ParameterShape> shapes(8, {"weight", {1 << 19}, 0});
    CHECK(estimate_memory(ResolvedConfig(config, 2), shapes).disk == 32 << 20);
  });
}

TEST_CASE("a disk that is too small is refused at the start, with the size needed") {
  const Scratch scratch;
  on_ranks(1, [&] {
    const Config config = with_nvme(config_with(3, adam), scratch.path());
    // 2^44 elements at 12 bytes, for the gradient and two moments. The weight is in no unit.
    const NamedTensors huge{{{"weight", at::zeros({}).expand({int64_t{1} << 44}).requires_grad_()}}};
    CHECK(message_of<InputError>([&] { const Engine engine(huge, config); }) ==
          has("free, and the ranks of this host need 201326592 MiB; name another \"nvme_path\""));

    // A quota is noticed only when the space is reserved.
    std::signal(SIGXFSZ, SIG_IGN);
    const Trial joins_the_ranks(config_with(0, adam));
    const rlimit quota{5 << 20, 5 << 20};
    setrlimit(RLIMIT_FSIZE, &quota);
    CHECK(message_of<InputError>([&] { const Trial trial(config, {{1 << 20}}); }) == has("has no room for 16 MiB"));

    const fs::path file = scratch.write("file", "");
    CHECK(message_of<InputError>([&] { const Trial trial(with_nvme(config, file / "folder")); }) ==
          has("/file/folder\" cannot be written to"));
  });
}

TEST_CASE("a failed NVMe read ends the run with an error that names the disk, and harms no checkpoint") {
  const Scratch scratch;
  const auto config = [&] { return with_nvme(config_with(2, adam), scratch / "nvme"); };
  const launcher::Outcome outcome = outcome_on_ranks(2, [&] {
    Trial trial(config());
    trial.train_to(1);
    trial.engine.save_checkpoint(scratch / "run");
    trial.backward(0);
    if (rank() == 1) fs::resize_file(open_files_in(scratch / "nvme").at(0), 20480);
    trial.engine.step();
  });
  CHECK(outcome.message == has("/nvme: cannot read the offloaded state"));

  on_ranks(1, [&] {
    Trial trial(config());
    REQUIRE(trial.engine.load_checkpoint(scratch / "run", {.allows_other_batch = true})->step == 1);
    trial.backward(0);
    const fs::path file = open_files_in(scratch / "nvme").at(0);
    const uintmax_t size = fs::file_size(file);
    fs::resize_file(file, size - 4096);
    CHECK_THROWS_AS(trial.engine.step(), Error);
    // Half of an update must not replace the last checkpoint, even if the disk comes back.
    fs::resize_file(file, size);
    CHECK(message_of<Error>([&] { trial.engine.save_checkpoint(scratch / "run", {.keep = 1}); }) ==
          has("an update has failed halfway"));
    CHECK(Trial(config()).engine.load_checkpoint(scratch / "run", {.weights_only = true})->step == 1);
  });
}

TEST_CASE("a kill during an update on NVMe leaves no swap file, and the resumed run equals an uninterrupted one") {
  const Scratch scratch;
  const auto config = [&] {
    return with_nvme(config_with(3, "optimizer: {type: 'broken'}"), scratch / "nvme")
        .set("plugin_paths", (build_folder() / "broken").string());
  };
  const launcher::Outcome outcome = outcome_on_ranks(2, [&] {
    Trial trial(config());
    trial.train_to(2);
    trial.engine.save_checkpoint(scratch / "run");
    if (rank() == 1) setenv("FAULT", "killed", 1);  // NOLINT(concurrency-mt-unsafe): no other thread reads it
    trial.train_to(3);
  });
  CHECK(outcome.has_crashed);
  CHECK(fs::is_empty(scratch / "nvme"));
  on_ranks(2, [&] {
    Trial resumed(config());
    Trial unbroken(config());
    REQUIRE(resumed.engine.load_checkpoint(scratch / "run")->step == 2);
    for (Trial* trial : {&resumed, &unbroken}) trial->train_to(4);
    CHECK(resumed.outcome().equal(unbroken.outcome()));
  });
}

TEST_CASE("NVMe without a path is refused, and a resolved config keeps the path") {
  const Config config = config_with(3, adam).set("zero_optimization.offload_param.device", "nvme");
  CHECK(message_of<InputError>([&] { ResolvedConfig(config, 1); }) == has("but no \"nvme_path\""));
  const ResolvedConfig resolved(with_nvme(config, "/disk").set("aio", "{queue_depth: 999, single_submit: true}"), 1,
                                true);
  CHECK(resolved.config().get<int64_t>("aio.queue_depth") == 64);
  CHECK(ResolvedConfig(resolved.config(), 1, true).json() == resolved.json());
  CHECK(resolved.json() == has("\"nvme_path\": \"/disk\""));
}

}  // namespace
}  // namespace drawbar::test::offload_test
