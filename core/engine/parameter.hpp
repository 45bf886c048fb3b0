// One parameter of the model. Its weight has up to four forms:
//   - The model's tensor is the one that the program and autograd see.
//   - The flat weight is the whole weight in the sharding plugin's memory, in the weight dtype. The ABI calls it the
//     weight's home. The model's tensor is a view of it, or a copy if the compute dtype differs.
//   - The slices (slice.hpp) are the ranges of the weight that this rank updates.
//   - The masters (optimizer_state.hpp) are fp32 copies of 16-bit slices.
// An update writes the masters and the slices. The plugin then all-gathers the slices into the flat weight.
#pragma once

#include <c10/util/FunctionRef.h>

#include "engine/catalog.hpp"

namespace drawbar::engine {

// How a gradient gets to the optimizer.
enum class GradientLayout : uint8_t {
  dense,
  sparse,       // travels as rows and values; the optimizer gets it as a dense gradient
  lazy_sparse,  // travels the same way; the optimizer gets only those rows
};

// What the current step knows of a parameter.
struct StepState {
  // During a backward, this is the gradient that the sharding plugin reads. Afterwards it is a late gradient, which a
  // nested backward completed after the plugin had read the first. PyTorch's reentrant checkpointing causes those.
  at::Tensor gradient;
  bool is_gradient_wanted = false;  // in this backward, the plugin has neither got the gradient nor dropped it
  bool was_gathered = false;        // the weight has had its values at some time in this backward
  bool was_used = false;            // this rank has computed a gradient in this step
  bool is_skipped = false;          // it is frozen, or unused on all ranks, so the update skips it as torch.optim does
};

// A non-empty parameter that is trainable, or frozen and sharded.
class Parameter {
 public:
  Parameter(const LocalTensor& local, at::ScalarType weight_type, at::ScalarType compute_type);
  Parameter(Parameter&&) = delete;

  const LocalTensor& local() const { return *local_; }
  const std::string& name() const { return local_->name(); }
  const at::Tensor& tensor() const { return tensor_; }
  at::ScalarType weight_type() const { return weight_type_; }
  int64_t count() const { return description_.count; }
  const drawbar_parameter& description() const { return description_; }
  const drawbar_parameter& whole_description() const { return whole_description_; }

  GradientLayout layout() const { return layout_; }
  void set_layout(GradientLayout layout) { layout_ = layout; }

  // There is no flat weight before `place`, nor between `withdraw` and `restore`.
  const at::Tensor& flat_weight() const { return flat_weight_; }
  bool is_placed() const { return seen_data_ != nullptr; }
  bool is_gathered() const { return flat_weight_.defined(); }

  // Makes `flat` the flat weight, and moves the initial values into it. All replicas call.
  void place(const at::Tensor& flat);

  // ZeRO-3 reshards the weight with `withdraw`, and calls `restore` once it has all-gathered it. In between, the
  // model's tensor and its views read as NaN.
  void withdraw();
  void restore(const at::Tensor& flat);

  // Call one of these after the flat weight has changed. They update the model's tensor if that is a copy: all of it,
  // or what `write` writes. A weight of up to `most_for_one_thread` elements is copied by one thread.
  static constexpr int64_t most_for_one_thread = 32768;
  void refresh();
  void refresh_part(c10::function_ref<void(const at::Tensor& copy)> write);

  // Sets a callback that runs after each `refresh` and `restore`, on any thread.
  void after_refresh(std::function<void()> callback) { after_refresh_ = std::move(callback); }

  // Views that the program takes between these two calls keep their values when the weight is resharded.
  void begin_snapshot();
  void end_snapshot();

  // These tell whether the program has replaced the tensor's memory, or written to it in a way that autograd sees.
  bool has_new_memory() const { return tensor_.const_data_ptr() != seen_data_; }
  bool has_new_version() const { return version_.current_version() != seen_version_; }
  bool is_edited() const { return has_new_memory() || has_new_version(); }

  // Throws if the program has edited the weight while it is sharded.
  void refuse_lost_edit() const;

  // The memory that the engine gave the model's tensor. Once an edit has been copied into the flat weight, `reattach`
  // points the tensor at that memory again, and the parameter counts as unedited.
  const at::Tensor& compute_weight() const { return data_; }
  void reattach();

  StepState step;
  int64_t missed_updates = 0;  // the optimizer's step count for this parameter is lower by this much

 private:
  bool aliases_flat_weight() const { return compute_type_ == weight_type_; }
  void use(at::Tensor data);
  void swap_storage(void* data, std::shared_ptr<void> owner);
  void bump_version();

  // Each step reads these members of every parameter, so they lie together and are not reached through `local_`.
  at::Tensor tensor_;
  c10::VariableVersion version_;
  const void* seen_data_ = nullptr;
  uint32_t seen_version_ = 0;
  at::ScalarType weight_type_;
  at::ScalarType compute_type_;
  GradientLayout layout_ = GradientLayout::dense;

  const LocalTensor* local_;
  std::vector<int64_t> shape_;
  drawbar_parameter description_;
  drawbar_parameter whole_description_;
  at::Tensor flat_weight_;
  at::Tensor data_;  // what the model's tensor points at
  at::Tensor data_before_snapshot_;
  int snapshots_ = 0;
  std::shared_ptr<void> gathered_;  // owns the memory of `data_` between `restore` and `withdraw`
  std::function<void()> after_refresh_;
};

}  // namespace drawbar::engine
