// Runs one of LibTorch's own Adam classes on slices.
#pragma once

#include "adam.hpp"

namespace drawbar::optimizer {

constexpr std::array<drawbar_option, 4> libtorch_adam_options(const char* weight_decay) {
  return {lr_option("0.001"), betas_option("[0.9, 0.999]"), eps_option("1e-8"), weight_decay_option(weight_decay)};
}

void update_with_libtorch(bool is_decoupled, const sdk::Step& step, sdk::Slices slices);

template <bool is_decoupled>
struct LibTorchAdam {
  static constexpr const char* state_schema = Adam::state_schema;
  static constexpr std::array slots = Adam::slots;

  static void update(const sdk::Step& step, sdk::Slices slices) { update_with_libtorch(is_decoupled, step, slices); }
};

}  // namespace drawbar::optimizer
