// The model's parameters as training sees them: where their weights live, and in which types.
#pragma once

#include <drawbar/abi/precision.h>

#include <unordered_map>
#include <unordered_set>

#include "engine/catalog.hpp"
#include "tensor/rows.hpp"

namespace drawbar::engine {

// How a gradient gets to the optimizer.
enum class GradientLayout : uint8_t {
  dense,
  sparse,       // travels as rows and values; the optimizer gets it as a dense gradient
  lazy_sparse,  // travels the same way; the optimizer gets only those rows
};

// A trainable, non-empty tensor of the model.
class Parameter {
 public:
  Parameter(const LocalTensor& local, at::ScalarType weight_type, at::ScalarType compute_type);
  Parameter(Parameter&&) = delete;

  const LocalTensor& local() const { return *local_; }
  const std::string& name() const { return local_->name(); }
  const at::Tensor& tensor() const { return local_->tensor; }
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
  void refresh();
  void refresh_rows(const tensor::Rows& rows);

  // If the program has written to the tensor since the last call, copies it to the flat weight and returns true.
  bool sync_user_edit();

  GradientLayout layout = GradientLayout::dense;
  bool was_gathered_in_backward = false;

  // It has not required a gradient in any backward of this step, so the update passes it over, as torch.optim's does.
  bool is_frozen = false;
  int64_t missed_updates = 0;

 private:
  bool aliases_flat_weight() const { return compute_type_ == weight_type_; }
  void assign(const at::Tensor& values);
  void swap_storage(void* data, std::shared_ptr<void> owner);
  bool is_edited() const;
  void refuse_lost_edit() const;
  void refuse_mistyped_load() const;
  void bump_version();

  const LocalTensor* local_;
  at::ScalarType weight_type_;
  at::ScalarType compute_type_;
  std::vector<int64_t> shape_;
  drawbar_parameter description_;
  drawbar_parameter whole_description_;
  at::Tensor flat_weight_;
  const void* seen_data_ = nullptr;
  int64_t seen_version_ = 0;
};

// A model's tensors, sorted by what training does with them. Making it changes none of them.
class Parameters {
 public:
  Parameters(const NamedTensors& model, const drawbar_types& types, at::Device device);

  // Where the model is to be.
  at::Device device() const { return device_; }
  const drawbar_types& types() const { return types_; }

  std::deque<LocalTensor>& local_tensors() { return local_tensors_; }
  std::deque<Parameter>& trainable() { return trainable_; }
  const std::deque<Parameter>& trainable() const { return trainable_; }
  Parameter& operator[](size_t index) { return trainable_[index]; }
  const Parameter& operator[](size_t index) const { return trainable_[index]; }
  size_t size() const { return trainable_.size(); }

  // Nothing for a frozen or empty parameter. Throws, naming `holder`, if the tensor is not the model's.
  std::optional<size_t> index_of(const at::Tensor& tensor, const char* holder = "a parameter group") const;

  // The indices of a replica group's trainable parameters, ascending.
  std::vector<size_t> held_by(const ReplicaGroup& replicas) const;

  // Gives all replicas the first one's frozen parameters and buffers.
  void synchronize(const Catalog& catalog, bool casts_buffers);

  // Throws if a parameter that was frozen at the start now requires a gradient, since it has no place in the plan.
  void refuse_unfrozen() const;

  // Rounds a frozen parameter to the precision's types, and a buffer too if the settings ask for that.
  void cast_untrained(const LocalTensor& local) const;

 private:
  at::ScalarType compute_type_of(const std::string& name) const;

  drawbar_types types_;
  at::Device device_;
  bool casts_buffers_ = false;
  std::deque<LocalTensor> local_tensors_;
  std::deque<Parameter> trainable_;
  std::unordered_map<const c10::TensorImpl*, std::optional<size_t>> indices_;
  std::unordered_set<std::string> batch_norms_;  // the prefixes of modules with fp32 running statistics
};

}  // namespace drawbar::engine
