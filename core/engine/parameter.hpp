// One parameter: where its weight lives, and what the model's tensor points at.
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

// A non-empty tensor of the model that is trainable, or frozen and sharded.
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

  // The whole weight in the sharding plugin's memory, flat and in the weight type. The ABI calls it the weight's home.
  // Undefined before `place`, and between `withdraw` and `restore`.
  const at::Tensor& flat_weight() const { return flat_weight_; }
  bool is_placed() const { return seen_data_ != nullptr; }

  // All replicas call. Moves the initial values into `flat`. The model's tensor becomes a view of it, or a copy if the
  // compute type is another than the weight type.
  void place(const at::Tensor& flat);

  // ZeRO-3 frees the weight and gathers it again with these. In between, the tensor and its views read as NaN.
  void withdraw();
  void restore(const at::Tensor& flat);

  // After the flat weight has changed: updates the model's copy, if it has one.
  static constexpr int64_t most_for_one_thread = 32768;  // elements
  void refresh();
  void refresh_part(c10::function_ref<void(const at::Tensor& copy)> write);

  // Views that the program takes between these two keep their values when the weight is withdrawn.
  void begin_snapshot();
  void end_snapshot();

  // If the program has written to the tensor since the last call, has the flat weight hold that and returns true.
  // Autograd does not see a write through `.data`. `compares` finds that too, by asking whether the flat weight differs
  // from this rank's slices.
  bool sync_user_edit(bool compares, c10::function_ref<bool()> differs);

  // From now on a checksum answers in place of `differs`, which would have to read a disk.
  void keep_checksum();

  GradientLayout layout = GradientLayout::dense;
  bool was_gathered_in_backward = false;

  // What the sharding plugin reads, in a backward. After one, what came too late for that: nested backward passes, as
  // in PyTorch's reentrant checkpointing, may finish a gradient several times.
  at::Tensor gradient;
  bool takes_gradient = false;    // in this backward, the plugin has neither got it nor dropped it
  bool has_had_gradient = false;  // in this step, on this rank

  // It is frozen or unused in this step, so the update passes it over, as torch.optim's does.
  bool is_frozen = false;
  int64_t missed_updates = 0;

 private:
  bool aliases_flat_weight() const { return compute_type_ == weight_type_; }
  void use(at::Tensor data);
  void swap_storage(void* data, std::shared_ptr<void> owner);
  bool is_edited() const;
  void copy_edit_to_flat_weight();
  std::string checksum() const;
  void refuse_lost_edit() const;
  void refuse_mistyped_load() const;
  void bump_version();

  // Each step reads these of every parameter, so they lie together and need no detour through `local_`.
  at::Tensor tensor_;
  c10::VariableVersion version_;
  const void* seen_data_ = nullptr;
  uint32_t seen_version_ = 0;
  at::ScalarType weight_type_;
  at::ScalarType compute_type_;
  bool keeps_checksum_ = false;

  const LocalTensor* local_;
  std::vector<int64_t> shape_;
  drawbar_parameter description_;
  drawbar_parameter whole_description_;
  at::Tensor flat_weight_;
  at::Tensor data_;  // what the model's tensor points at
  at::Tensor data_before_snapshot_;
  int snapshots_ = 0;
  std::shared_ptr<void> gathered_;  // owns the memory of `data_` between `restore` and `withdraw`
  std::string checksum_;
};

}  // namespace drawbar::engine
