#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <vector>

#include "drawbar/config.hpp"
#include "drawbar/model_parallel.hpp"

namespace drawbar {

namespace nn {
class Runner;
}

// An instance of a layer plugin. Copies share it.
class Layer {
 public:
  // `params` is a JSON object of the plugin's options. The config says where plugins are.
  Layer(const Config& config, const std::string& plugin, const std::string& params = "");

  // Sets the group of ranks among which the layer's operations communicate. `members` is ascending and includes this
  // rank. The group is created by an Engine with this layout, whose model lists the layer.
  void spread_over(std::vector<int> members, const ModelParallel& layout = {}) const;

  // Runs an operation inside autograd. Pass an undefined tensor for an absent input.
  std::vector<at::Tensor> apply(const std::string& operation, const std::vector<at::Tensor>& inputs,
                                bool is_training = true) const;

 private:
  friend detail::Access;
  std::shared_ptr<nn::Runner> runner_;
};

}  // namespace drawbar
