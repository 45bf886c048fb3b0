// Sorts the model's parameters into trainable and frozen ones, and chooses each one's dtype.
#pragma once

#include <set>
#include <unordered_map>
#include <unordered_set>

#include "engine/parameter.hpp"
#include "host/precision.hpp"

namespace drawbar::engine {

struct Dtypes {
  at::ScalarType stored;   // of the shards and the all-gathers
  at::ScalarType compute;  // of the model's tensor
};

inline bool is_16_bit(at::ScalarType type) { return type == at::kBFloat16 || type == at::kHalf; }

// The dtypes for a tensor that comes as `own`. The fp32 precision casts nothing. A 16-bit precision casts floats to its
// dtype, except the fp32 parameters of a model that has 16-bit ones. Frozen float8 and integers are never cast.
Dtypes choose_dtypes(at::ScalarType own, Role role, const drawbar_types& precision, bool model_has_16_bit);

// The constructor changes none of the model's tensors.
class Parameters {
 public:
  Parameters(std::deque<LocalTensor> local_tensors, const host::Precision& precision, at::Device device);
  Parameters(Parameters&&) = delete;

  // The device that the model will be moved to.
  at::Device device() const { return device_; }

  // The precision's dtypes, and those that the parameter with this index is stored, accumulated and reduced in.
  const drawbar_types& types() const { return types_; }
  // A frozen weight of a dtype that plugins do not know has another of its size there, since they only move it.
  const drawbar_types& types_of(size_t index) const;

  Dtypes dtypes_of(const LocalTensor& local) const;

  // The dtypes that the model's floating parameters have once they are cast.
  const std::set<at::ScalarType>& compute_types() const { return compute_types_; }

  std::deque<LocalTensor>& local_tensors() { return local_tensors_; }
  std::deque<Parameter>& trainable() { return trainable_; }
  const std::deque<Parameter>& trainable() const { return trainable_; }

  // The trainable parameters come first, and then the frozen ones that are sharded.
  Parameter& operator[](size_t index) { return *all_[index]; }
  const Parameter& operator[](size_t index) const { return *all_[index]; }
  size_t size() const { return trainable_.size(); }
  size_t size_with_frozen() const { return all_.size(); }

  // The index of a trainable parameter, or nullopt for a frozen or empty one. Throws, naming `holder`, if the tensor is
  // not the model's. With `index_with_frozen`, a sharded frozen parameter has an index too.
  std::optional<size_t> index_of(const at::Tensor& tensor, const char* holder = "a parameter group") const;
  std::optional<size_t> index_with_frozen(const at::Tensor& tensor, const char* holder) const;

  bool trains(const at::Tensor& tensor) const;

  // The indices of a replica group's trainable parameters, ascending.
  std::vector<size_t> held_by(const ReplicaGroup& replicas) const;

  // Marks the frozen parameters of these units for sharding, by giving them indices.
  void shard_frozen(const std::vector<Unit>& units);

  // Broadcasts the buffers and the unsharded frozen parameters from their first replica, and casts them.
  void synchronize(const Catalog& catalog, bool casts_buffers);

  // Casts a frozen parameter to its dtypes, and a buffer too if the config asks for that.
  void cast_untrained(const LocalTensor& local) const;

 private:
  drawbar_types types_;
  std::map<at::ScalarType, drawbar_types> types_by_weight_;
  std::set<at::ScalarType> compute_types_;
  at::Device device_;
  bool casts_buffers_ = false;
  std::deque<LocalTensor> local_tensors_;
  bool has_16_bit_ = false;
  std::deque<Parameter> trainable_;
  std::deque<Parameter> sharded_frozen_;
  std::vector<Parameter*> all_;
  std::unordered_map<const c10::TensorImpl*, std::optional<size_t>> indices_;
  std::unordered_set<std::string> batch_norms_;  // the prefixes of modules with fp32 running statistics
};

}  // namespace drawbar::engine
