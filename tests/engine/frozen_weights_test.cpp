// Frozen weights at stage 3, and in checkpoints.
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>

#include "drawbar/checkpoint_reader.hpp"
#include "drawbar/nn/as_unit.hpp"
#include "drawbar/safetensors.hpp"
#include "drawbar/world.hpp"
#include "support/check.hpp"
#include "support/models.hpp"
#include "support/scratch.hpp"

namespace drawbar::test::frozen_weights_test {
namespace {

namespace fs = std::filesystem;

constexpr const char* sgd = "gradient_clipping: 0, optimizer: {type: 'SGD', params: {lr: 0.125}}";

// Two layers, each a frozen matrix with a trained one added. The frozen ones have a type each.
struct Adapted {
  Adapted(const Config& config, int64_t seed, int64_t width = 9, bool is_mixed = false)
      : model(make(seed, width, is_mixed)), engine(model, config) {}

  static NamedTensors make(int64_t seed, int64_t width, bool is_mixed) {
    NamedTensors model;
    for (const int layer : {0, 1}) {
      const at::Tensor base =
          summable({width, width}, seed + layer).to(is_mixed && layer == 0 ? at::kBFloat16 : at::kFloat);
      const at::Tensor adapter = at::zeros({width}).requires_grad_();
      model.parameters.emplace_back("base" + std::to_string(layer), base);
      model.parameters.emplace_back("adapter" + std::to_string(layer), adapter);
      model.units.emplace_back(Unit::Tensors{base, adapter});
    }
    return model;
  }

  const at::Tensor& base(size_t layer) const { return model.parameters[2 * layer].second; }

  void step() {
    at::Tensor x = noise({2, base(0).size(0)}, engine.steps());
    for (const size_t layer : {0U, 1U}) {
      const auto work = [&](const Unit::Tensors& inputs) {
        const at::Tensor y = inputs[0].to(base(layer).dtype()).mm(base(layer));
        return Unit::Tensors{y.add(model.parameters[(2 * layer) + 1].second).tanh()};
      };
      x = model.units[layer].run(work, {x})[0];
    }
    engine.backward(x.to(at::kFloat).square().mean());
    engine.step();
  }

  at::Tensor weights() {
    std::vector<at::Tensor> all;
    engine.for_each_weight([&](const auto& /*names*/, const at::Tensor& values) { all.push_back(values.flatten()); });
    return at::cat(all);
  }

  NamedTensors model;
  Engine engine;
};

// Of several hard links to one file, only one counts.
std::vector<fs::path> frozen_files_in(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    const auto is_same = [&](const fs::path& file) { return fs::equivalent(file, entry); };
    if (entry.path().filename().string().starts_with("frozen-") && std::ranges::none_of(files, is_same))
      files.push_back(entry);
  }
  std::ranges::sort(files);
  return files;
}

TEST_CASE("a model with sharded frozen weights trains like one with whole frozen weights, in each dtype and on NVMe") {
  const Scratch scratch;
  on_ranks(2, [&] {
    for (int run = 0; run < 6; ++run) {
      INFO("run ", run);
      const auto config_at = [&](int stage) {
        Config config =
            config_with(stage, sgd).set("precision", run % 3 == 1 ? "{type: 'bf16', params: {compute: 'fp32'}}" : "{}");
        if (run >= 3 && stage == 3)
          config.set("zero_optimization.offload_param",
                     "{device: 'nvme', nvme_path: '" + scratch.path().string() + "'}");
        return config;
      };
      Adapted whole(config_at(0), 1, 9, run % 3 == 2);
      // Every rank gets rank 0's frozen weights.
      Adapted sharded(config_at(3), 1 + rank(), 9, run % 3 == 2);
      CHECK(whole.engine.has_values(whole.base(0)));
      CHECK_FALSE(sharded.engine.has_values(sharded.base(0)));
      CHECK(sharded.base(0).dtype() == whole.base(0).dtype());
      for (Adapted* one : {&whole, &sharded}) {
        one->step();
        one->engine.with_whole({one->base(1)}, [&] { one->base(1).variable_data()[8].fill_(0.25); });
        one->step();
      }
      CHECK(sharded.weights().equal(whole.weights()));
      CHECK_FALSE(sharded.engine.has_values(sharded.base(1)));
      CHECK(message_of<InputError>([&] { const Engine second(sharded.model, config_at(0)); }) ==
            has("another engine has sharded"));
    }
  });
}

TEST_CASE("a rank stores only its shard of the frozen weights, in their stored dtype, with no gradient or state") {
  on_ranks(2, [] {
    const Config config = config_with(3, sgd).set("precision", "{type: 'bf16', params: {compute: 'fp32'}}");
    const Adapted joins_the_ranks(config, 1);
    const double before = heap_megabytes();
    const Adapted adapted(config, 1, 2048);
    CHECK(heap_megabytes() - before == near(2 * 4 * 2 / 2.0, 0.1));
  });
}

TEST_CASE("the frozen weights of deferred units do not pile up while the trainable ones are made") {
  on_ranks(2, [] {
    double peak = 0;
    torch::nn::Sequential model;
    for (int layer = 0; layer < 16; ++layer) {
      const nn::AsUnit unit = nn::deferred_unit([&] {
        peak = std::max(peak, heap_megabytes());
        return torch::nn::Linear(1024, 1024);
      });
      unit->named_parameters()["weight"].set_requires_grad(false);
      model->push_back(unit);
    }
    const Adapted joins_the_ranks(config_with(3, sgd), 1);
    const double before = heap_megabytes();
    const Engine engine(model, config_with(3, sgd));
    // The model has 64 MiB.
    CHECK(peak - before < 40);
  });
}

TEST_CASE("a run's checkpoints store its frozen weights once, and resume at other world sizes and stages") {
  const Scratch scratch;
  on_ranks(2, [&] {
    Adapted adapted(config_with(3, sgd), 1, 200);
    adapted.engine.save_checkpoint(scratch / "run");
    REQUIRE(frozen_files_in(scratch / "run").size() == 2);
    adapted.step();
    CHECK(read_checkpoint_info(adapted.engine.save_checkpoint(scratch / "run", {.keep = 2}).folder).bytes < 20'000);
    CHECK(frozen_files_in(scratch / "run").size() == 2);
    CHECK(frozen_files_in(scratch / "run/global_step1").size() == 2);
    adapted.step();
    adapted.engine.save_weights(scratch / "expected");
  });
  for (const auto& [ranks, stage] : {std::pair(3, 3), std::pair(1, 0)}) {
    on_ranks(ranks, [&] {
      Adapted adapted(config_with(stage, sgd), 5, 200);
      adapted.engine.load_checkpoint(scratch / "run", {.allows_other_batch = true});
      adapted.step();
      const SafetensorsFile expected(scratch / "expected");
      adapted.engine.for_each_weight([&](const auto& names, const at::Tensor& values) {
        CHECK(largest_difference(values, expected.read(names[0])) < 1e-6);
      });
    });
  }
}

TEST_CASE(
    "changed or damaged frozen weights are saved again, and are deleted with the last checkpoint that uses them") {
  const Scratch scratch;
  Adapted adapted(config_with(3, sgd), 1);
  const SaveOptions last_two{.keep = 2, .is_numbered = true};
  adapted.engine.save_checkpoint(scratch / "run", last_two);
  const fs::path first = frozen_files_in(scratch / "run").at(0);
  scratch.write(first, std::string(fs::file_size(first), 'x'));
  fs::last_write_time(first, fs::last_write_time(first) + std::chrono::seconds(1));
  CHECK(message_of<InputError>([&] { adapted.engine.load_checkpoint(scratch / "run"); }) ==
        has(first.filename().string() + ": its checksum is"));
  adapted.engine.save_checkpoint(scratch / "run", last_two);
  CHECK(adapted.engine.load_checkpoint(scratch / "run").has_value());

  adapted.engine.with_whole({adapted.base(0)}, [&] { adapted.base(0).zero_(); });
  adapted.engine.save_checkpoint(scratch / "run", last_two);
  CHECK(frozen_files_in(scratch / "run").size() == 2);
  const CheckpointWeights latest(adapted.engine.save_checkpoint(scratch / "run", last_two).folder);
  CHECK(frozen_files_in(scratch / "run").size() == 1);
  CHECK_FALSE(fs::exists(first));
  CHECK(latest.read(latest.entries()[0]).equal(at::zeros({9, 9})));

  // A renamed checkpoint keeps its frozen weights, and so does one in another tag's folder.
  fs::rename(find_checkpoint(scratch / "run").value(), scratch / "run/best");
  for (const int value : {1, 2, 3}) {
    adapted.engine.with_whole({adapted.base(0)}, [&] { adapted.base(0).fill_(value); });
    adapted.engine.save_checkpoint(scratch / "run", {.keep = 1});
    adapted.engine.save_checkpoint(scratch / "tags", {.tag = value == 1 ? "first" : "last"});
  }
  for (const char* folder : {"run", "tags"}) CHECK(frozen_files_in(scratch / folder).size() == 2);
  for (const char* folder : {"run/best", "tags/first"})
    CHECK(adapted.engine.load_checkpoint(scratch / folder).has_value());

  adapted.engine.save_checkpoint(scratch / "without", {.excludes_frozen = true});
  CHECK(frozen_files_in(scratch / "without").empty());
}

// The fixture is Adapted(config_with(3, sgd), 1) on 2 ranks, saved after its adapters were filled with 0.5.
TEST_CASE("a version 2 checkpoint loads, and if it is moved away from its frozen weights the error names them") {
  const Scratch scratch;
  const fs::path run = source_folder() / "tests/fixtures/checkpoint-2";
  fs::create_directories(scratch / "a/b");
  fs::copy(run / "000001-step-0", scratch / "a/b/moved");
  const auto base_after = [](const fs::path& folder, bool is_strict) {
    Adapted adapted(config_with(2, sgd), 5);
    adapted.engine.load_checkpoint(folder, {.weights_only = true, .is_strict = is_strict});
    CHECK(adapted.engine.master_weight("adapter1").equal(at::full({9}, 0.5)));
    return adapted.base(1);
  };
  CHECK(base_after(run, true).equal(summable({9, 9}, 2)));
  CHECK(message_of<InputError>([&] { base_after(scratch / "a/b/moved", true); }) ==
        has(frozen_files_in(run).at(0).filename().string()));
  CHECK(base_after(scratch / "a/b/moved", false).equal(summable({9, 9}, 6)));
  for (const fs::path& file : frozen_files_in(run)) fs::copy(file, scratch / "a/b/moved");
  CHECK(base_after(scratch / "a/b/moved", true).equal(summable({9, 9}, 2)));
}

}  // namespace
}  // namespace drawbar::test::frozen_weights_test
