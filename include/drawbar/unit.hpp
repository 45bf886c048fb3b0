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

// Whether a unit drops its activations, and runs again in backward with the same random numbers.
enum class Recompute : uint8_t { by_config, always, never };

// A part of a model that uses its parameters only within `run`. At ZeRO stage 3 they have values only then, and in that
// call's backward. List it in the model's NamedTensors. Copies share it.
class Unit {
 public:
  using Tensors = std::vector<at::Tensor>;
  using Work = std::function<Tensors(const Tensors& inputs)>;

  explicit Unit(Tensors parameters, Recompute recompute = Recompute::by_config);

  // Also knows the part's buffers, which a second run must not move, and the units within it.
  explicit Unit(const NamedTensors& part, Recompute recompute = Recompute::by_config);

  // All replicas run the same units in the same order. `work` may be called again during backward, so it must not
  // refer to anything that is gone or replaced by then.
  Tensors run(const Work& work, const Tensors& inputs) const;

  // The two ends of `run`, without recomputation. Pass `leave` what `enter` gave and the work's results, also after a
  // failure. It gives them back, with a copy in place of any view of a parameter.
  uint64_t enter() const;
  Tensors leave(uint64_t entry, Tensors results) const;

 private:
  friend detail::Access;
  std::shared_ptr<engine::UnitState> state_;
};

}  // namespace drawbar
