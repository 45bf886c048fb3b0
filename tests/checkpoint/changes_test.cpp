// What a program changes after it has made its engine comes back from a checkpoint.
#include <torch/optim/sgd.h>

#include "drawbar/checkpoint_reader.hpp"
#include "drawbar/world.hpp"
#include "support/check.hpp"
#include "support/models.hpp"
#include "support/scratch.hpp"

namespace drawbar::test::changes_test {
namespace {

constexpr const char* sgd = "optimizer: {type: 'SGD', params: {lr: 1}}";

NamedTensors with_cache(at::IntArrayRef shape) {
  NamedTensors model = make_parameters({{3}});
  model.buffers.emplace_back("cache", at::zeros(shape));
  return model;
}

TEST_CASE("a resized buffer is restored in its new shape, which may differ between ranks") {
  const Scratch scratch;
  on_ranks(2, [&] {
    const at::Tensor grown = noise({5 + rank(), 2}, rank());
    const NamedTensors model = with_cache({4});
    Engine engine(model, config_with(2, sgd));
    model.buffers[0].second.resize_as_(grown).copy_(grown);
    const Checkpoint saved = engine.save_checkpoint(scratch / "run");
    engine.save_weights(scratch / "weights");
    const CheckpointWeights stored(saved.folder);
    CHECK(stored.read(stored.entries()[1]).equal(noise({5, 2}, 0)));

    for (const std::vector<int64_t>& shape : {std::vector<int64_t>{4}, {5, 2}}) {
      const NamedTensors fresh = with_cache(shape);
      Engine(fresh, config_with(1, sgd)).load_checkpoint(scratch / "run");
      CHECK(fresh.buffers[0].second.equal(grown));
    }
    const NamedTensors sized = with_cache({5, 2});
    Engine(sized, config_with(1, sgd)).load_weights(scratch / "weights");
    CHECK(sized.buffers[0].second.equal(noise({5, 2}, 0)));
    CHECK(message_of<Error>([&] { Engine(with_cache({7}), config_with(1, sgd)).load_checkpoint(scratch / "run"); }) ==
          has("it is of another model"));
  });
}

TEST_CASE("a resume restores a client optimizer's learning rate only if the program had changed it") {
  const Scratch scratch;
  const auto rate_after = [&](double initial,
                              const std::function<void(Engine&, torch::optim::OptimizerOptions&)>& work) {
    const NamedTensors model = make_parameters({{3}});
    const auto client = std::make_shared<torch::optim::SGD>(std::vector{model.parameters[0].second}, initial);
    Engine engine(model, config_with(0, ""), {.groups = {{.client = client}}});
    work(engine, client->param_groups()[0].options());
    return client->param_groups()[0].options().get_lr();
  };
  const double after_going_back = rate_after(1, [&](Engine& engine, auto& options) {
    engine.save_checkpoint(scratch / "run", {.tag = "before"});
    options.set_lr(0.25);
    engine.save_checkpoint(scratch / "run", {.tag = "after"});
    engine.load_checkpoint(scratch / "run", {.tag = "before"});
  });
  CHECK(after_going_back == 1);
  for (const auto& [tag, rate] : {std::pair{"before", 2.0}, {"after", 0.25}})
    CHECK(rate_after(2, [&](Engine& engine, auto&) { engine.load_checkpoint(scratch / "run", {.tag = tag}); }) == rate);
}

TEST_CASE("two stored tensors load into one tied tensor only if they are equal") {
  const Scratch scratch;
  const NamedTensors untied = make_parameters({{3}, {3}});
  NamedTensors tied = make_parameters({{3}});
  tied.parameters.emplace_back("p1", tied.parameters[0].second);
  Engine saving(untied, config_with(0, sgd));
  Engine loading(tied, config_with(0, sgd));
  saving.save_weights(scratch / "weights");
  saving.save_checkpoint(scratch / "run");
  CHECK(message_of<InputError>([&] { loading.load_weights(scratch / "weights"); }) == has(R"("p0" and "p1" differ)"));
  CHECK(message_of<InputError>([&] { loading.load_checkpoint(scratch / "run"); }) == has(R"("p0" and "p1" differ)"));

  for (const auto& [name, weight] : untied.parameters) weight.detach().fill_(2);
  saving.save_weights(scratch / "weights");
  loading.load_weights(scratch / "weights");
  CHECK(loading.master_weight("p1").equal(at::full({3}, 2.0)));
}

}  // namespace
}  // namespace drawbar::test::changes_test
