// Saves that do not stop the training, and the commands on a program's own checkpoints.
#include "drawbar/checkpoint_reader.hpp"
#include "drawbar/safetensors.hpp"
#include "drawbar/world.hpp"
#include "support/check.hpp"
#include "support/models.hpp"
#include "support/scratch.hpp"

namespace drawbar::test::decoupled_test {
namespace {

namespace fs = std::filesystem;

constexpr const char* decoupled = "optimizer: {type: 'SGD', params: {lr: 1}}, checkpoint: {writer: {decoupled: true}}";

TEST_CASE("a decoupled save has the weights of its call, and is whole when the engine is gone") {
  const Scratch scratch;
  const at::Tensor before = noise({300, 70}, 1);
  on_ranks(2, [&] {
    const NamedTensors model = make_parameters({{300, 70}});
    const at::Tensor& weight = model.parameters[0].second;
    weight.detach().copy_(before);
    {
      Engine engine(model, config_with(2, decoupled));
      CHECK(engine.save_checkpoint(scratch / "run").written.valid());
      engine.backward(weight.sum());
      engine.step();
    }
    CHECK(fs::exists(scratch / "run/latest"));
  });
  REQUIRE(scratch.run("drawbar export run model").status == 0);
  const SafetensorsFile exported(scratch / "model/model.safetensors");
  CHECK(exported.read(exported.entries().begin()->first).equal(before));
}

TEST_CASE("an export does not pass over a latest checkpoint that is a broken link") {
  const Scratch scratch;
  Engine engine(make_parameters({{3}}), config_with(0, decoupled));
  for (const bool is_numbered : {false, true}) {
    const fs::path run = scratch / (is_numbered ? "numbered" : "named");
    engine.save_checkpoint(run, {.is_numbered = is_numbered, .is_blocking = true});
    const fs::path last =
        engine.save_checkpoint(run, {.tag = "best", .is_numbered = is_numbered, .is_blocking = true}).folder;
    for (const fs::path& entry : {last, run / "latest"}) {
      fs::remove_all(entry);
      fs::create_symlink("unmounted", entry);
      const Result result = scratch.run("drawbar export " + run.filename().string() + " model");
      CHECK(result.status == 2);
      CHECK(result.err == has(entry.filename().string() + ": it is a link to unmounted"));
    }
  }
}

}  // namespace
}  // namespace drawbar::test::decoupled_test
