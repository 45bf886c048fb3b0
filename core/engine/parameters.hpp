#pragma once

#include <drawbar/abi/precision.h>

#include <deque>
#include <unordered_map>
#include <unordered_set>

#include "drawbar/engine.hpp"

namespace drawbar::engine {

// A trainable, non-empty tensor of the model.
class Parameter {
 public:
  Parameter(std::string name, at::Tensor tensor, at::ScalarType weight_type, at::ScalarType compute_type);
  Parameter(Parameter&&) = delete;

  const std::string& name() const { return name_; }
  const at::Tensor& tensor() const { return tensor_; }
  const drawbar_parameter& description() const { return description_; }
  int64_t count() const { return description_.count; }

  // Flat, in the weight type. Undefined until `move_to`.
  const at::Tensor& home() const { return home_; }

  // The model reads `home` from now on, directly if the types allow, else through `show_home`.
  void move_to(const at::Tensor& home);
  void show_home();

  // If the program has written to the tensor since the last call, copies it home and returns true.
  bool adopt_edit();

 private:
  bool reads_home() const { return compute_type_ == weight_type_; }

  std::string name_;
  at::Tensor tensor_;
  at::ScalarType weight_type_;
  at::ScalarType compute_type_;
  std::vector<int64_t> shape_;
  drawbar_parameter description_;
  at::Tensor home_;
  const void* seen_data_ = nullptr;
  int64_t seen_version_ = 0;
};

// A model's tensors, sorted by what training does with them. Making it changes none of them.
class Parameters {
 public:
  Parameters(NamedTensors model, const drawbar_types& types);

  std::deque<Parameter>& trainable() { return trainable_; }
  const std::deque<Parameter>& trainable() const { return trainable_; }
  Parameter& operator[](size_t index) { return trainable_[index]; }
  const Parameter& operator[](size_t index) const { return trainable_[index]; }
  size_t size() const { return trainable_.size(); }

  // Nothing for a frozen or empty parameter. Throws if the tensor is not the model's.
  std::optional<size_t> index_of(const at::Tensor& tensor) const;
  size_t index_of(const std::string& name) const;

  // Gives every rank the first one's parameters and buffers, and casts the parameters that will get no home.
  void synchronize(const ProcessGroup& world, bool casts_buffers);

 private:
  at::ScalarType compute_type_of(const std::string& name) const;

  NamedTensors model_;
  drawbar_types types_;
  std::deque<Parameter> trainable_;
  std::unordered_map<const c10::TensorImpl*, std::optional<size_t>> indices_;
  std::unordered_set<std::string> statistics_owners_;
};

}  // namespace drawbar::engine
