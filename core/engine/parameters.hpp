#pragma once

#include <drawbar/abi/precision.h>

#include <unordered_map>
#include <unordered_set>

#include "engine/catalog.hpp"
#include "tensor/rows.hpp"

namespace drawbar::engine {

// How a gradient gets to the optimizer.
enum class Route : uint8_t {
  dense,
  rows,       // as rows and values, which the optimizer is given among zeros
  lazy_rows,  // which the optimizer is given alone
};

// A trainable, non-empty tensor of the model.
class Parameter {
 public:
  Parameter(const Holding& holding, at::ScalarType weight_type, at::ScalarType compute_type);
  Parameter(Parameter&&) = delete;

  const Holding& holding() const { return *holding_; }
  const std::string& name() const { return holding_->name(); }
  const at::Tensor& tensor() const { return holding_->tensor; }
  int64_t count() const { return description_.count; }
  const drawbar_parameter& description() const { return description_; }
  const drawbar_parameter& whole_description() const { return whole_description_; }

  // Flat, in the weight type. Undefined until it is placed, and while it is withdrawn.
  const at::Tensor& home() const { return home_; }
  bool is_placed() const { return seen_data_ != nullptr; }

  // Called by all replicas. The model reads `home` from now on, directly if the types allow, else through `show_home`.
  void place(const at::Tensor& home);

  // In between, the tensor and all its views read as NaN.
  void withdraw();
  void restore(const at::Tensor& home);

  void show_home();
  void show_rows(const tensor::Rows& rows);

  // If the program has written to the tensor since the last call, copies it home and returns true.
  bool adopt_edit();

  Route route = Route::dense;
  bool had_home_in_backward = false;

 private:
  bool reads_home() const { return compute_type_ == weight_type_; }
  void move_in(const at::Tensor& values);
  void point_to(void* data, std::shared_ptr<void> owner);
  bool is_edited() const;
  void refuse_lost_edit() const;
  void note_change();

  const Holding* holding_;
  at::ScalarType weight_type_;
  at::ScalarType compute_type_;
  std::vector<int64_t> shape_;
  drawbar_parameter description_;
  drawbar_parameter whole_description_;
  at::Tensor home_;
  const void* seen_data_ = nullptr;
  int64_t seen_version_ = 0;
};

// A model's tensors, sorted by what training does with them. Making it changes none of them.
class Parameters {
 public:
  Parameters(const NamedTensors& model, const drawbar_types& types, at::Device device);

  // Where the model is to be.
  at::Device device() const { return device_; }

  std::deque<Holding>& holdings() { return holdings_; }
  std::deque<Parameter>& trainable() { return trainable_; }
  const std::deque<Parameter>& trainable() const { return trainable_; }
  Parameter& operator[](size_t index) { return trainable_[index]; }
  const Parameter& operator[](size_t index) const { return trainable_[index]; }
  size_t size() const { return trainable_.size(); }

  // Nothing for a frozen or empty parameter. Throws, naming `holder`, if the tensor is not the model's.
  std::optional<size_t> index_of(const at::Tensor& tensor, const char* holder = "a parameter group") const;

  // The trainable ones, ascending. All the replicas have them in that order.
  std::vector<size_t> held_by(const Replicas& replicas) const;

  // Gives all replicas the first one's frozen parameters and buffers.
  void synchronize(const Catalog& catalog, bool casts_buffers);

  // Gives a frozen parameter, or a buffer that follows them, the rounded values that the model is to compute with.
  void cast_if_due(const Holding& holding) const;

 private:
  at::ScalarType compute_type_of(const std::string& name) const;

  drawbar_types types_;
  at::Device device_;
  bool casts_buffers_ = false;
  std::deque<Holding> holdings_;
  std::deque<Parameter> trainable_;
  std::unordered_map<const c10::TensorImpl*, std::optional<size_t>> indices_;
  std::unordered_set<std::string> statistics_owners_;
};

}  // namespace drawbar::engine
