// The model's parameters as training sees them: which are trained, and in which types.
#pragma once

#include <drawbar/abi/precision.h>

#include <unordered_map>
#include <unordered_set>

#include "engine/parameter.hpp"

namespace drawbar::engine {

// A model's tensors, sorted by what training does with them. Making it changes none of them.
class Parameters {
 public:
  // EngineOptions says what the last does.
  Parameters(const NamedTensors& model, const drawbar_types& types, at::Device device, bool keeps_mixed_types);
  Parameters(Parameters&&) = delete;

  // Where the model is to be.
  at::Device device() const { return device_; }
  const drawbar_types& types() const { return types_; }

  std::deque<LocalTensor>& local_tensors() { return local_tensors_; }
  std::deque<Parameter>& trainable() { return trainable_; }
  const std::deque<Parameter>& trainable() const { return trainable_; }

  // The trainable parameters come first, and then the frozen ones that are sharded.
  Parameter& operator[](size_t index) { return *all_[index]; }
  const Parameter& operator[](size_t index) const { return *all_[index]; }
  size_t size() const { return trainable_.size(); }
  size_t size_with_frozen() const { return all_.size(); }

  // Nothing for a frozen or empty parameter. Throws, naming `holder`, if the tensor is not the model's.
  std::optional<size_t> index_of(const at::Tensor& tensor, const char* holder = "a parameter group") const;

  // The same, but a frozen parameter that is sharded has an index too.
  std::optional<size_t> index_with_frozen(const at::Tensor& tensor, const char* holder) const;

  // The indices of a replica group's trainable parameters, ascending.
  std::vector<size_t> held_by(const ReplicaGroup& replicas) const;

  // Gives the frozen parameters of these units their indices, unless they are of a type that plugins do not take.
  void shard_frozen(const std::vector<Unit>& units);

  // Gives all replicas the first one's buffers, and its other frozen parameters.
  void synchronize(const Catalog& catalog, bool casts_buffers);

  // Throws if a parameter that was frozen at the start now requires a gradient, since it has no place in the plan.
  void refuse_unfrozen() const;

  // Rounds a frozen parameter to the precision's types, and a buffer too if the settings ask for that.
  void cast_untrained(const LocalTensor& local) const;
  at::ScalarType stored_type_of(const LocalTensor& untrained) const;

 private:
  void look_for_mixed_types();
  at::ScalarType compute_type_of(const LocalTensor& local) const;

  drawbar_types types_;
  drawbar_type frozen_type_;  // the precision's weight type
  bool is_mixed_ = false;
  at::Device device_;
  bool casts_buffers_ = false;
  std::deque<LocalTensor> local_tensors_;
  std::deque<Parameter> trainable_;
  std::deque<Parameter> sharded_frozen_;
  std::vector<Parameter*> all_;
  std::unordered_map<const c10::TensorImpl*, std::optional<size_t>> indices_;
  std::unordered_set<std::string> batch_norms_;  // the prefixes of modules with fp32 running statistics
};

}  // namespace drawbar::engine
