// Where the ranks' parts of a tensor lie in the whole of it.
#pragma once

#include <map>

#include "engine/parameters.hpp"

namespace drawbar::blocks {

struct Boxes {
  struct Box {
    std::vector<int64_t> offsets;
    std::vector<int64_t> shape;
  };

  // Both take and return flat tensors. One is the whole tensor, and the other has its parts end to end.
  at::Tensor assemble(const at::Tensor& parts) const;
  at::Tensor take_apart(const at::Tensor& whole) const;

  std::vector<int64_t> whole_shape;
  std::map<int64_t, Box> by_start;
};

// All ranks call. Returns the boxes of each wanted parameter that `is_updated_whole`, by its index. Throws InputError
// unless all ranks hold parts of the same such parameters, in the same order.
std::map<size_t, Boxes> gather_boxes(const engine::Parameters& parameters, const ProcessGroup& world,
                                     const std::function<bool(size_t index)>& is_wanted);

}  // namespace drawbar::blocks
