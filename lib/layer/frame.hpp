// The host table of abi/layer.h, and the tensors of one forward or backward call of a layer plugin.
#pragma once

#include <ATen/core/Tensor.h>
#include <drawbar/abi/layer.h>

#include <deque>

#include "host/callbacks.hpp"
#include "tensor/communicator.hpp"

namespace drawbar::nn {

// The metadata of an input, which backward gets instead of its values.
struct InputMeta {
  std::vector<int64_t> shape;
  at::TensorOptions options;
  bool needs_gradient;
};
using InputMetas = std::vector<std::optional<InputMeta>>;

class Frame : public host::Callbacks<Frame, drawbar_frame> {
 public:
  // Without a group, the layer runs on one rank.
  Frame(const tensor::Communicator* group, bool is_training);
  Frame(Frame&&) = delete;

  void set_inputs(at::TensorList inputs);
  void set_backward_inputs(InputMetas inputs, at::TensorList kept, at::TensorList gradients);

  const drawbar_call& call() const { return call_; }
  const std::vector<at::Tensor>& given() const { return given_; }
  const std::vector<at::Tensor>& kept() const { return kept_; }

 private:
  struct View {
    at::Tensor tensor;
    bool is_made;
    drawbar_tensor abi;
  };

  const drawbar_tensor* add(const at::Tensor& tensor, bool is_made);
  drawbar_tensors to_abi(at::TensorList tensors);
  const View& view_of(const drawbar_tensor* tensor) const;

  void make(drawbar_type type, drawbar_device device, const int64_t* shape, int64_t dimensions,
            const drawbar_tensor** tensor);
  void give(int64_t index, const drawbar_tensor* tensor, const drawbar_tensor* rows);
  void keep(const drawbar_tensor* tensor);
  void exchange(const drawbar_collective* const* collectives, int64_t count);

  const tensor::Communicator* group_;
  drawbar_call call_{};
  std::deque<View> views_;
  std::deque<std::vector<const drawbar_tensor*>> lists_;
  std::optional<InputMetas> input_metas_;  // set only in backward
  std::vector<at::Tensor> given_;
  std::vector<at::Tensor> kept_;
};

}  // namespace drawbar::nn
