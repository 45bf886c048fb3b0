#pragma once

#include <ATen/core/Tensor.h>
#include <drawbar/abi/layer.h>

#include <deque>

#include "host/callbacks.hpp"
#include "host/communicator.hpp"

namespace drawbar::nn {

// What backward is told of an input.
struct InputForm {
  std::vector<int64_t> shape;
  at::TensorOptions options;
  bool needs_gradient;
};
using InputForms = std::vector<std::optional<InputForm>>;

// One call of a layer plugin: the tensors that it is shown and that it makes, and the host table behind it.
class Frame : public host::Callbacks<Frame, drawbar_frame> {
 public:
  // Without a group, the layer is alone.
  Frame(const host::Communicator* group, bool is_training);
  Frame(Frame&&) = delete;

  void show_inputs(at::TensorList inputs) { call_.inputs = show(inputs); }
  void show_backward(InputForms inputs, at::TensorList kept, at::TensorList gradients);

  const drawbar_call& call() const { return call_; }
  const std::vector<at::Tensor>& given() const { return given_; }
  const std::vector<at::Tensor>& kept() const { return kept_; }

 private:
  struct View {
    at::Tensor tensor;
    bool is_made;
    drawbar_tensor shown;
  };

  const drawbar_tensor* add(const at::Tensor& tensor, bool is_made);
  drawbar_tensors show(at::TensorList tensors);
  const View& view_of(const drawbar_tensor* tensor) const;

  void make(drawbar_type type, drawbar_device device, const int64_t* shape, int64_t dimensions,
            const drawbar_tensor** tensor);
  void give(int64_t index, const drawbar_tensor* tensor, const drawbar_tensor* rows);
  void keep(const drawbar_tensor* tensor);
  void exchange(const drawbar_collective* const* collectives, int64_t count);

  const host::Communicator* group_;
  drawbar_call call_{};
  std::deque<View> views_;
  std::deque<std::vector<const drawbar_tensor*>> lists_;
  std::optional<InputForms> forms_;  // in backward
  std::vector<at::Tensor> given_;
  std::vector<at::Tensor> kept_;
};

}  // namespace drawbar::nn
