// Runs the operations of a layer plugin as an autograd function. It is what a public Layer holds.
#pragma once

#include <functional>

#include "drawbar/layer.hpp"
#include "layer/frame.hpp"

namespace drawbar::nn {

// Computes an operation's outputs from its inputs with LibTorch's own operations.
using Formula = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>;

// True if a plugin can read the tensor: it is dense, and no subclass, transform or forward-mode tangent is involved.
bool is_plain(const at::Tensor& tensor);

class Runner : public std::enable_shared_from_this<Runner> {
 public:
  explicit Runner(host::Choice choice);

  const host::Choice& choice() const { return instance_.choice(); }
  std::vector<std::string> operation_names() const;

  void spread_over(std::vector<int> members, ModelParallel layout);

  // Creates the layer's process group. All ranks must call this.
  void connect(const tensor::Communicator& world, const ModelParallel& layout);

  // Backward differentiates the formula where the plugin cannot serve: for second derivatives and batched gradients.
  // The formula gets zeros for an input that the plugin has not kept, so the gradients must not depend on that one.
  std::vector<at::Tensor> apply(const std::string& operation, const std::vector<at::Tensor>& inputs, bool is_training,
                                Formula formula = {}) const;

  // Returns the plugin's sample inputs for an operation.
  std::vector<at::Tensor> sample(const std::string& operation) const;

 private:
  struct Function;

  const drawbar_operation& find(const std::string& operation) const;
  const tensor::Communicator* group() const;
  void run(decltype(drawbar_operation::forward) function, Frame& frame) const;

  host::Instance instance_;
  std::vector<drawbar_operation> operations_;
  std::vector<int> members_;
  ModelParallel layout_;
  std::optional<tensor::Communicator> group_;
};

}  // namespace drawbar::nn
