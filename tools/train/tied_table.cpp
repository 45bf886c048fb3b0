#include "train/tied_table.hpp"

#include <torch/csrc/autograd/custom_function.h>

namespace drawbar::train {
namespace {

struct Fork : torch::autograd::Function<Fork> {
  using Context = torch::autograd::AutogradContext;
  using Tensors = std::vector<at::Tensor>;

  static Tensors forward(Context* /*context*/, const at::Tensor& table) { return {table.alias(), table.alias()}; }
  static Tensors backward(Context* /*context*/, const Tensors& gradients) {
    // A sparse gradient has a row for each token, and 16 bits are too few to add up those of a frequent one.
    const at::Tensor& rows = gradients[0];
    const bool is_narrow = rows.is_sparse() && rows.element_size() == 2;
    return {gradients[1].add_(is_narrow ? rows.to(at::kFloat).coalesce().to(rows.scalar_type()) : rows)};
  }
};

}  // namespace

TiedTable::TiedTable(const at::Tensor& table) {
  const std::vector<at::Tensor> views = Fork::apply(table);
  for_lookup = views[0];
  for_head = views[1];
}

}  // namespace drawbar::train
