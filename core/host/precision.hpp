// The C++ wrapper of a precision plugin: tensor types, the loss scale, and whether to skip a step.
#pragma once

#include <drawbar/abi/precision.h>

#include <span>

#include "host/instance.hpp"

namespace drawbar::host {

class Precision {
 public:
  explicit Precision(Choice choice)
      : instance_(std::move(choice)), table_(instance_.plugin().table<drawbar_precision>()) {}

  const Choice& choice() const { return instance_.choice(); }
  drawbar_types types(drawbar_device device) const;

  // The types for parameters that are stored as `weight`. Those that the precision has not cast keep their own dtype
  // throughout, except where its option "accumulation" or "reduction" asks for fp32.
  drawbar_types types_for(drawbar_type weight, drawbar_device device) const;

  double loss_scale() const;

  // Call it once a step, since it also updates the loss scale.
  bool should_skip(bool overflow);

  std::vector<double> save() const;
  void load(std::span<const double> state);

 private:
  Instance instance_;
  drawbar_precision table_;
};

// "fp32", "bf16" or "fp16"; empty for any other type.
std::string type_name(drawbar_type type);

}  // namespace drawbar::host
