// The optimizers as their descriptions state them: in double precision, on whole tensors, sharing no code with the
// plugins.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

#include "drawbar/engine.hpp"

namespace drawbar::test {

struct Reference {
  std::string name;
  at::Tensor weight;
  at::Tensor m;
  at::Tensor v;
  at::Tensor slow;
  double t = 0;
  double trust_ratio = 0;
};

// Takes one optimizer step on one tensor. `t` has already been incremented.
using Formula = std::function<void(Reference&, const at::Tensor& gradient)>;

struct AdamValues {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double decay = 0;
  bool corrects = true;
};

Formula adam(AdamValues values, bool decoupled);
Formula lamb(AdamValues values, bool eps_inside, double lowest, double highest);
Formula lion(AdamValues values);
Formula ademamix(AdamValues values, double beta3, double alpha, double warmup_steps);
Formula sgd(double lr, double momentum, double dampening, double decay, bool nesterov);
Formula adagrad(double lr, double lr_decay, double decay, double start);
Formula muon(double lr, double momentum, AdamValues others);

std::vector<Reference> references_of(const NamedTensors& model);
void advance(Reference& reference, const Formula& formula, const at::Tensor& gradient);

}  // namespace drawbar::test
