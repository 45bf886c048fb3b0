#pragma once

#include <torch/nn/module.h>

namespace drawbar::nn {

// Any module that maps one tensor to one.
struct Transform {
  template <class Holder>
    requires requires(const Holder& holder) { holder.ptr(); }
  Transform(const Holder& holder) : Transform(holder.ptr()) {}

  template <class Impl>
  Transform(const std::shared_ptr<Impl>& impl)
      : module(impl), forward([impl](const at::Tensor& rows) { return impl->forward(rows); }) {}

  std::shared_ptr<torch::nn::Module> module;
  std::function<at::Tensor(const at::Tensor&)> forward;
};

}  // namespace drawbar::nn
