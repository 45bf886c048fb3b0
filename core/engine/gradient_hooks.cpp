#include "engine/gradient_hooks.hpp"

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

}  // namespace drawbar::engine
