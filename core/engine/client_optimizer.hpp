#pragma once

#include "engine/groups.hpp"

namespace drawbar::engine {

struct ClientGroup {
  std::vector<at::Tensor> tensors;
  Group group;  // without its parameters
};

// A stock Adam, AdamW, SGD or Adagrad becomes its plugin, with one group for each of its own. Any other optimizer has
// state that cannot be cut, so it runs as it is, as one group, and only where `sharding` keeps parameters whole.
std::vector<ClientGroup> groups_of_client(const std::shared_ptr<torch::optim::Optimizer>& client,
                                          const Parameters& parameters, const Config& config,
                                          const host::Plugin& sharding, const std::string& name);

}  // namespace drawbar::engine
