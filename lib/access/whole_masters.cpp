#include "access/whole_masters.hpp"

#include <c10/util/ScopeExit.h>

namespace drawbar::access {

void run_on_whole_masters(const std::vector<engine::GatheredBlocks>& blocks, const engine::Parameters& parameters,
                          std::optional<float> gradient_scale, const std::function<void()>& work) {
  struct Swap {
    at::Tensor parameter;
    at::Tensor weight;
    at::Tensor master;
  };
  std::vector<std::vector<engine::GatheredBlocks::Values>> values;
  {
    std::vector<Swap> swaps;
    const auto swap_back = c10::make_scope_exit([&] {
      for (const Swap& swap : swaps) {
        swap.parameter.mutable_grad().reset();
        swap.parameter.set_data(swap.weight);
      }
    });
    for (const engine::GatheredBlocks& some : blocks) {
      for (size_t i = 0; auto& [gradient, master] : values.emplace_back(some.gather())) {
        const engine::Parameter& parameter = parameters[some.own()[i++].parameter];
        const at::Tensor& tensor = parameter.tensor();
        tensor.set_data(swaps.emplace_back(tensor, tensor.variable_data(), master.view_as(tensor)).master);
        if (gradient_scale && !parameter.step.is_skipped)
          tensor.mutable_grad() = std::exchange(gradient, {}).to(at::kFloat).mul_(*gradient_scale).view_as(tensor);
      }
    }
    work();
    // `work` may have given a parameter new memory.
    for (const Swap& swap : swaps) {
      if (!swap.master.is_set_to(swap.parameter)) swap.master.copy_(swap.parameter.detach());
    }
  }
  for (size_t i = 0; i < blocks.size(); ++i) blocks[i].scatter(values[i]);
}

}  // namespace drawbar::access
