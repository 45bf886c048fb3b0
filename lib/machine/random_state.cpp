#include "machine/random_state.hpp"

#include <ATen/Context.h>

#include "machine/gpus.hpp"

namespace drawbar::machine {
namespace {

RandomState state_of(at::Device device) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  return {device, generator.get_state()};
}

}  // namespace

void RandomState::restore() const {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(bytes);
}

std::vector<RandomState> random_states() {
  if (rank_device().is_cpu()) return {state_of(at::kCPU)};
  return {state_of(at::kCPU), state_of(rank_device())};
}

}  // namespace drawbar::machine
