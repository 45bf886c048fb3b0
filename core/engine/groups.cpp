#include "engine/groups.hpp"

#include <drawbar/abi/optimizer.h>

namespace drawbar::engine {

void choose_gradient_layouts(Parameters& parameters, const std::vector<Group>& groups,
                             const std::vector<LookupTable>& tables, bool has_sparse_gradients) {
  std::unordered_set<const c10::TensorImpl*> sparse;
  for (const LookupTable& table : tables) {
    if (has_sparse_gradients || table.has_sparse_layout) sparse.insert(table.weight.unsafeGetTensorImpl());
  }
  for (const Group& group : groups) {
    // A client's own optimizer needs every row on every rank.
    if (group.optimizer.instance) continue;
    for (const size_t index : group.parameters) {
      Parameter& parameter = parameters[index];
      if (parameter.tensor().dim() != 2) continue;
      if (sparse.contains(parameter.tensor().unsafeGetTensorImpl())) parameter.layout = GradientLayout::sparse;
      if (group.optimizer.plugin.can(DRAWBAR_OPTIMIZER_SPARSE)) parameter.layout = GradientLayout::lazy_sparse;
    }
  }
}

}  // namespace drawbar::engine
