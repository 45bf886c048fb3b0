// The mixture-of-experts blocks of the model small-moe.
#pragma once

#include <functional>

#include "drawbar/model.hpp"
#include "train/model_shape.hpp"

namespace drawbar::train {

// What one block of experts did with this rank's tokens.
struct Routing {
  at::Tensor auxiliary_loss;
  double auxiliary_weight;
  at::Tensor counts;  // the tokens that chose each expert, before dropping
  int64_t dropped;
};

struct Experts {
  // Returns the output, the auxiliary loss, the counts and the number dropped.
  std::function<Unit::Tensors(const at::Tensor& x, bool is_training)> run;
  double auxiliary_weight;
};

// Adds a mixture of the model's MLPs to `model`, and the parameters of all its ranks to `parameter_count`.
Experts add_experts(const std::string& name, const ModelShape& shape, const Config& config, NamedTensors& model,
                    int64_t& parameter_count);

}  // namespace drawbar::train
