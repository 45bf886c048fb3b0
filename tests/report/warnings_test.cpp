#include <unistd.h>

#include "drawbar/util/log.hpp"
#include "drawbar/world.hpp"
#include "support/check.hpp"
#include "support/models.hpp"
#include "support/scratch.hpp"

namespace drawbar::test::warnings_test {
namespace {

// What all ranks print while they do `work`.
std::string messages_of(int ranks, const std::function<void()>& work) {
  const Scratch scratch;
  on_ranks(ranks, [&] {
    REQUIRE(std::freopen((scratch / "messages").c_str(), "a", stderr) != nullptr);
    work();
  });
  return read_text(scratch / "messages");
}

TEST_CASE("a warning is printed once, whichever ranks have it") {
  const std::string messages = messages_of(3, [] {
    const NamedTensors model = make_parameters({{2}});
    util::warn("on all");
    Engine engine(model, config_with(2, "optimizer: {type: 'SGD', params: {lr: 1}}"));
    const at::Tensor loss = model.parameters[0].second.sum();
    engine.backward(rank() == 0 ? loss : loss.detach());
    engine.step();
    engine.world().barrier();
    if (rank() == 2) util::warn("at the end");
  });
  CHECK(messages ==
        "warning: on all\nwarning: rank 1: a loss does not depend on any parameter, so its gradients are zero\n"
        "warning: rank 2: at the end\n");
}

TEST_CASE("a learning rate that the scheduler ignores gets a warning, and one that it scales gets none") {
  const auto under = [](const std::string& scheduler) {
    return messages_of(1, [&] {
      const NamedTensors model = make_parameters({{2}});
      Engine engine(model, config_with(0, "optimizer: {type: 'SGD', params: {lr: 0.1}}, scheduler: " + scheduler));
      engine.set_learning_rate(0.01);
      for (; engine.steps() < 3; engine.step()) engine.backward(model.parameters[0].second.sum());
    });
  };
  CHECK(under("{type: 'WarmupLR', params: {warmup_max_lr: 0.1, warmup_num_steps: 2}}") == has("has no effect"));
  CHECK(under("{type: 'StepLR', params: {step_size: 1}}").empty());
}

}  // namespace
}  // namespace drawbar::test::warnings_test
