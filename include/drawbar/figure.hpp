#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace drawbar {

// One scalar for a monitor such as TensorBoard. The engine uses tags like "Train/Samples/lr", with the number of
// samples as the step.
struct Figure {
  std::string tag;
  double value;
  int64_t step;
};

using Monitor = std::function<void(const std::vector<Figure>&)>;

}  // namespace drawbar
