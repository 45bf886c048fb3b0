#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <vector>

#include "drawbar/detail.hpp"

namespace drawbar {

struct NamedTensors;

namespace engine {
struct UnitState;
}

// Activation checkpointing: whether a unit drops its activations, and recomputes them in backward with the same RNG
// state.
enum class Recompute : uint8_t { by_config, always, never };

// A part of a model that uses its parameters only within `run`. At ZeRO stage 3 they are all-gathered for that call and
// for its backward, and resharded afterwards. List the unit in the model's NamedTensors. Copies refer to the same unit.
class Unit {
 public:
  using Tensors = std::vector<at::Tensor>;
  using Work = std::function<Tensors(const Tensors& inputs)>;

  explicit Unit(Tensors parameters, Recompute recompute = Recompute::by_config);

  // This form also records the part's nested units, and its buffers, which recomputation must leave unchanged.
  explicit Unit(const NamedTensors& part, Recompute recompute = Recompute::by_config);

  // All data-parallel ranks must run the same units in the same order. `work` may be called again during backward, so
  // it must not refer to anything that is gone or replaced by then.
  Tensors run(const Work& work, const Tensors& inputs) const;

  // `enter` all-gathers the parameters and `leave` reshards them, as `run` does but without recomputation. Pass `leave`
  // the value from `enter` and the work's results, even after a failure. It returns the results, with any view of a
  // parameter replaced by a copy.
  uint64_t enter() const;
  Tensors leave(uint64_t entry, Tensors results) const;

 private:
  friend detail::Access;
  std::shared_ptr<engine::UnitState> state_;
};

}  // namespace drawbar
