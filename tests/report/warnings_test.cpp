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

}  // namespace
}  // namespace drawbar::test::warnings_test
