#include "sparse/layouts.hpp"

#include <drawbar/abi/optimizer.h>

namespace drawbar::sparse {

void choose_gradient_layouts(engine::Parameters& parameters, const std::vector<engine::Group>& groups,
                             const std::vector<LookupTable>& tables, bool has_sparse_gradients) {
  std::unordered_set<const c10::TensorImpl*> marked;
  for (const LookupTable& table : tables) {
    if (has_sparse_gradients || table.has_sparse_layout) marked.insert(table.weight.unsafeGetTensorImpl());
  }
  for (const engine::Group& group : groups) {
    // A client's own optimizer needs every row on every rank.
    if (group.client_step) continue;
    for (const size_t index : group.parameters) {
      engine::Parameter& parameter = parameters[index];
      if (parameter.tensor().dim() != 2) continue;
      if (marked.contains(parameter.tensor().unsafeGetTensorImpl()))
        parameter.set_layout(engine::GradientLayout::sparse);
      if (group.optimizer.plugin.can(DRAWBAR_OPTIMIZER_SPARSE))
        parameter.set_layout(engine::GradientLayout::lazy_sparse);
    }
  }
}

}  // namespace drawbar::sparse
