// Runs the program's own torch::optim::Optimizer, which DeepSpeed calls a client optimizer.
#pragma once

#include "drawbar/engine.hpp"
#include "engine/groups.hpp"

namespace drawbar::nn {

struct ClientGroup {
  std::vector<at::Tensor> tensors;
  engine::Group group;  // without its parameters
};

// A stock Adam, AdamW, SGD or Adagrad becomes its plugin, with one group for each of its own. Any other optimizer has
// state that cannot be cut, so it runs as it is, as one group, and only where `sharding` keeps parameters whole.
std::vector<ClientGroup> groups_of_client(const std::shared_ptr<torch::optim::Optimizer>& client, const Config& config,
                                          const host::Plugin& sharding, const std::string& name);

}  // namespace drawbar::nn
