#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <utility>
#include <vector>

#include "drawbar/layer.hpp"
#include "drawbar/unit.hpp"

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

// A parameter that has only a shape until an engine asks for its first values. So a model need not fit on one rank.
class DeferredTensor {
 public:
  // Frees the parameter's values. `make` is called once, on one of the ranks that hold it, or if it is collective, on
  // all of those.
  DeferredTensor(at::Tensor parameter, std::function<at::Tensor()> make, bool is_collective = false);

  const at::Tensor& tensor() const { return tensor_; }
  bool is_collective() const { return is_collective_; }

  // Empty once the parameter has values.
  std::function<at::Tensor()> make() const;

 private:
  at::Tensor tensor_;
  std::function<at::Tensor()> make_;
  bool is_collective_;
};

// All that an engine needs to know of a model. A tensor that appears under several names is tied.
struct NamedTensors {
  std::vector<std::pair<std::string, at::Tensor>> parameters{};
  std::vector<std::pair<std::string, at::Tensor>> buffers{};
  std::vector<TensorPart> parts{};
  std::vector<LookupTable> tables{};
  std::vector<Layer> layers{};  // those that are spread over ranks, in one order on all
  std::vector<Unit> units{};
  std::vector<DeferredTensor> deferred{};
  std::vector<at::Tensor> frozen{};  // parameters that are not trained, even if they require a gradient

  // Frozen tensors whose floating dtype is only a container for other bits, as with 4-bit weights stored in bf16. They
  // are never cast. Float8 and integer tensors need not be listed.
  std::vector<at::Tensor> packed{};

  // Those of `packed` that are the scales of others. If a checkpoint lacks one, the model keeps its own.
  std::vector<at::Tensor> scales{};

  // Adds all of that for a module and its children, with `prefix` before each name.
  void add(const torch::nn::Module& module, const std::string& prefix = "");
};

// A second base class for a module that has more than parameters and buffers to list.
class SelfDescribing {
 public:
  virtual ~SelfDescribing() = default;
  virtual void describe(NamedTensors& model) const = 0;
};

}  // namespace drawbar
