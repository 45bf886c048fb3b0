// Saves memory in the backward of a tied embedding.
#pragma once

#include <ATen/core/Tensor.h>

namespace drawbar::train {

// Two views of a table that both the lookup and the head use. Autograd would add a sparse gradient to a dense one in a
// second tensor of the table's size; through these, it is added in place.
struct TiedTable {
  explicit TiedTable(const at::Tensor& table);

  at::Tensor for_lookup;
  at::Tensor for_head;
};

}  // namespace drawbar::train
