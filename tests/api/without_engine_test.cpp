// The parts of the API that need no engine: configs, plugin descriptions and the checkpoint reader.
#include "drawbar/checkpoint_reader.hpp"
#include "drawbar/plugins.hpp"
#include "drawbar/resolved_config.hpp"
#include "support/check.hpp"
#include "support/models.hpp"
#include "support/scratch.hpp"

namespace drawbar::test::without_engine_test {
namespace {

TEST_CASE("Config::get returns a key's value in the requested type, and a type error gives the key's location") {
  const Config config = Config::parse("{a: {count: 3, rate: 0.5, open: 'auto'},\n name: 'x'}", "mine.json");
  CHECK(config.get<int64_t>("a.count") == 3);
  CHECK(config.get<double>("a.rate", "[0, 1)") == 0.5);
  CHECK(!config.get<bool>("a.open"));
  CHECK(config.json("a") == R"({"count":3,"open":"auto","rate":0.5})");
  CHECK(config.json("b.c") == "null");
  CHECK(config.origin() == "mine.json");
  CHECK(message_of<InputError>([&] { config.get<std::string>("name", "y|z"); }) ==
        R"(mine.json:2: "name" is "x"; write one of y, z)");
}

TEST_CASE("a resolved config computes the batch sizes, and the bytes that a parameter takes") {
  const ResolvedConfig resolved(Config::parse(R"({"train_batch_size": 24, "gradient_accumulation_steps": 3,
      "optimizer": {"type": "AdamW"}, "bf16": {"enabled": true}, "precision": {"params": {"compute": "fp32"}}})"),
                                2);
  CHECK(resolved.config().get<int64_t>("train_micro_batch_size_per_gpu") == 4);
  CHECK(resolved.optimizer_has_option("betas"));
  CHECK(!resolved.optimizer_has_option("momentum"));
  const ParameterBytes bytes = resolved.parameter_bytes();
  CHECK(std::vector{bytes.weight, bytes.compute, bytes.gradient} == std::vector<int64_t>{2, 4, 4});
  CHECK(resolved.state_bytes("weight", {5, 2}).sharded == 10 * 12);
}

TEST_CASE("describe_plugin reads a plugin's description from its file") {
  const PluginInfo plugin = describe_plugin(plugin_files("one_cycle").at(0));
  CHECK(plugin.file.filename() == plugin_file_name("scheduler", "one_cycle"));
  CHECK(plugin.type_names == std::vector<std::string>{"one_cycle", "OneCycle"});
  CHECK(std::ranges::count(plugin.options, "cycle_max_lr", &OptionInfo::name) == 1);
}

TEST_CASE("one process without an engine reads the full weights from a checkpoint of two ranks") {
  const Scratch scratch;
  const std::vector<std::vector<int64_t>> shapes{{5, 3}, {7}};
  CHECK(!find_checkpoint(scratch / "run"));
  on_ranks(2, [&] {
    Engine engine(make_parameters(shapes), config_with(2, R"("optimizer": {"type": "AdamW"})"));
    engine.save_checkpoint(scratch / "run", {.tag = "first"});
  });
  const std::filesystem::path folder = find_checkpoint(scratch / "run", {.tag = "first"}).value();
  CHECK(is_checkpoint(folder));
  CHECK(!is_checkpoint(scratch / "run"));
  CHECK(read_checkpoint_info(folder).global_batch_size == 2);
  const CheckpointWeights weights(folder);
  REQUIRE(weights.entries().size() == shapes.size());
  const NamedTensors model = make_parameters(shapes);
  for (size_t i = 0; const auto& [name, tensor] : model.parameters) {
    CHECK(weights.entries()[i].names == std::vector{name});
    CHECK(weights.read(weights.entries()[i++]).equal(tensor));
  }
}

}  // namespace
}  // namespace drawbar::test::without_engine_test
