#include "engine/gradient_hooks.hpp"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

namespace drawbar::engine {
namespace {

class Hook final : public torch::autograd::PostAccumulateGradHook {
 public:
  Hook(const std::function<void(size_t)>& ready, size_t index) : ready_(&ready), index_(index) {}

  void operator()(const at::Tensor& /*parameter*/) override { (*ready_)(index_); }

 private:
  const std::function<void(size_t)>* ready_;
  size_t index_;
};

}  // namespace

GradientHooks::GradientHooks(const Parameters& parameters, std::function<void(size_t)> ready)
    : parameters_(&parameters), ready_(std::move(ready)) {
  for (size_t index = 0; index < parameters.size(); ++index) {
    torch::autograd::impl::set_post_acc_grad_hooks(parameters[index].tensor(), std::make_unique<Hook>(ready_, index));
  }
}

GradientHooks::~GradientHooks() {
  for (const Parameter& parameter : parameters_->trainable()) {
    torch::autograd::impl::set_post_acc_grad_hooks(parameter.tensor(), nullptr);
  }
}

bool depends_on_more_than(const std::vector<at::Tensor>& results, const std::vector<at::Tensor>& sources) {
  using torch::autograd::Node;
  std::unordered_set<const Node*> seen{nullptr};
  for (const at::Tensor& source : sources) {
    if (source.requires_grad())
      seen.insert(source.is_leaf() ? torch::autograd::impl::try_get_grad_accumulator(source).get()
                                   : source.grad_fn().get());
  }
  std::vector<const Node*> waiting(results.size());
  std::ranges::transform(results, waiting.begin(), [](const at::Tensor& result) { return result.grad_fn().get(); });
  while (!waiting.empty()) {
    const Node* node = waiting.back();
    waiting.pop_back();
    if (!seen.insert(node).second) continue;
    if (node->next_edges().empty()) return true;
    for (const torch::autograd::Edge& edge : node->next_edges()) waiting.push_back(edge.function.get());
  }
  return false;
}

}  // namespace drawbar::engine
