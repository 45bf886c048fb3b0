#pragma once

#include "drawbar/layer.hpp"
#include "nn/frame.hpp"

namespace drawbar::nn {

// Runs the operations of a layer plugin, all inside one autograd function.
class Runner : public std::enable_shared_from_this<Runner> {
 public:
  explicit Runner(host::Choice choice);

  const host::Choice& choice() const { return instance_.choice(); }
  std::vector<std::string> operation_names() const;

  void spread_over(std::vector<int> members, ModelParallel layout);

  // Called by all ranks. Makes the layer's group.
  void connect(const host::Communicator& world, const ModelParallel& layout);

  std::vector<at::Tensor> apply(const std::string& operation, const std::vector<at::Tensor>& inputs,
                                bool is_training) const;

  // The plugin's own example of an operation's inputs.
  std::vector<at::Tensor> sample(const std::string& operation) const;

 private:
  struct Function;

  const drawbar_operation& find(const std::string& operation) const;
  const host::Communicator* group() const;
  void run(decltype(drawbar_operation::forward) function, Frame& frame) const;

  host::Instance instance_;
  std::vector<drawbar_operation> operations_;
  std::vector<int> members_;
  ModelParallel layout_;
  std::optional<host::Communicator> group_;
};

}  // namespace drawbar::nn
