// Runs the optimizers that are no plugins: an ExternalOptimizer, and the clients that no plugin can replace. While one
// steps, the model's parameters are swapped for their fp32 masters.
#pragma once

#include "blocks/gathered_blocks.hpp"
#include "drawbar/external_optimizer.hpp"
#include "engine/sharded_model.hpp"

namespace drawbar::nn {

// The placeholder plugin of an external group. It has no state, and holds the options that a scheduler may change.
// `params` is a JSON object, or empty.
host::Choice external_choice(const std::string& params, const std::string& owner);

class ExternalOptimizers {
 public:
  // All ranks call. From then on, each update of the model also steps `external` and the groups' clients.
  ExternalOptimizers(std::optional<ExternalOptimizer> external, const std::vector<engine::Group>& groups,
                     engine::ShardedModel& model);
  ExternalOptimizers(ExternalOptimizers&&) = delete;

  // The parameters that the ExternalOptimizer updates on this rank.
  std::vector<at::Tensor> owned_parameters() const;

  // All ranks call. Calls `work` while those parameters are their masters, and then writes the slices' masters and
  // weights. With a `gradient_scale`, they also have their gradients times that factor.
  void with_owned_masters(std::optional<float> gradient_scale, const std::function<void()>& work) const;

  // The name of a group whose client runs as it is, if there is one. A checkpoint cannot hold that client's state.
  std::optional<std::string> client_group() const;

 private:
  void plan_gathering(const engine::Catalog& catalog, const ProcessGroup& world);
  void step_client(size_t group, float gradient_scale) const;

  std::optional<ExternalOptimizer> external_;
  const std::vector<engine::Group>* groups_;
  const engine::Parameters* parameters_;
  const engine::Optimizers* optimizers_;
  std::vector<blocks::GatheredBlocks> gathered_;
  std::vector<size_t> client_groups_;
};

}  // namespace drawbar::nn
