#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace drawbar {

// A point of a curve, for the monitors. The engine's own have tags like "Train/Samples/lr", and samples as their step.
struct Figure {
  std::string tag;
  double value;
  int64_t step;
};

using Monitor = std::function<void(const std::vector<Figure>&)>;

}  // namespace drawbar
