#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <utility>
#include <vector>

#include "drawbar/layer.hpp"

namespace torch::nn {
class Module;
}

namespace drawbar {

// A parameter or buffer that not every rank holds. It is a box of the whole tensor that its name stands for, and the
// ranks that hold the same box are its replicas. The boxes of all ranks must fill the whole tensor.
struct TensorPart {
  at::Tensor tensor;
  std::vector<int64_t> whole_shape{};  // empty if the box is the whole, as an expert's weight is
  std::vector<int64_t> offsets{};
};

// A parameter of two dimensions whose rows are looked up. Its gradient travels as rows and values if the config says
// "sparse_gradients", or if it comes in sparse layout.
struct LookupTable {
  at::Tensor weight;
  bool has_sparse_layout = false;
};

// All that an engine needs to know of a model. A tensor that appears under several names is tied.
struct NamedTensors {
  std::vector<std::pair<std::string, at::Tensor>> parameters{};
  std::vector<std::pair<std::string, at::Tensor>> buffers{};
  std::vector<TensorPart> parts{};
  std::vector<LookupTable> tables{};
  std::vector<Layer> layers{};  // those that are spread over ranks, in one order on all

  // Adds all of that for a module and its children, with `prefix` before each name.
  void add(const torch::nn::Module& module, const std::string& prefix = "");
};

// A second base class for a module that has parts, tables or layers of its own to list.
class SelfDescribing {
 public:
  virtual ~SelfDescribing() = default;
  virtual void describe(NamedTensors& model) const = 0;
};

}  // namespace drawbar
