// The catalog records which rank holds which part of each of the model's tensors. Under plain data parallelism every
// rank holds all of every tensor. Experts and tensor-parallel layers differ between ranks.
#pragma once

#include <deque>
#include <map>

#include "drawbar/model.hpp"
#include "drawbar/process_group.hpp"
#include "tensor/communicator.hpp"

namespace drawbar::engine {

enum class Role : uint8_t { trainable, frozen, buffer };

// A tensor of the model as all ranks together have it.
struct GlobalTensor {
  std::vector<std::string> names;
  std::vector<int64_t> shape;
  Role role;
  at::ScalarType type;  // before the engine's cast
};

// A parameter or buffer of this rank's model: all of a global tensor, or the rectangular part of it at `offsets`.
struct LocalTensor {
  std::vector<std::string> names;  // several if it is tied
  at::Tensor tensor;
  Role role;
  bool is_part = false;  // the model lists it as a TensorPart, so other ranks may lack it
  std::vector<int64_t> whole_shape{};
  std::vector<int64_t> offsets{};
  std::vector<int64_t> initial_shape = tensor.sizes().vec();  // the program may resize a buffer

  at::ScalarType initial_type = tensor.scalar_type();
  bool is_left_alone = false;  // the model lists it as frozen
  bool is_packed = false;      // the model lists it as packed, so its bytes are never cast
  bool is_scale = false;       // the model lists it among the scales, which a checkpoint may lack

  std::function<at::Tensor()> make{};  // gives its values, if it is a DeferredTensor
  bool is_made_by_all = false;

  // The Catalog fills these in.
  const ProcessGroup* replicas = nullptr;  // the ranks that hold the same part
  size_t id = 0;                           // the global tensor's index in the catalog
  int64_t start = 0;                       // how many elements the global tensor's earlier parts have

  const std::string& name() const { return names[0]; }
  bool is_whole() const { return tensor.sizes() == whole_shape; }

  // Broadcasts the first replica's values and returns them. The result may share the tensor's memory. All replicas
  // call.
  at::Tensor initial_values(at::Device device) const;

  // Returns a view of this rank's part of a tensor that has the whole shape.
  at::Tensor part_of(const at::Tensor& whole) const;
};

// The ranks that hold the same parts of some tensors, and so reduce those gradients among themselves.
struct ReplicaGroup {
  tensor::Communicator communicator;
  ProcessGroup group;
  std::vector<int> ranks;  // in the world
  std::vector<LocalTensor*> local_tensors;

  // The number of members that are in this rank's tensor-parallel group. They see the same samples and compute the same
  // gradient, which must count only once.
  int copies;
};

class Catalog {
 public:
  // All ranks call. Throws InputError if their models do not fit together.
  Catalog(std::deque<LocalTensor>& local_tensors, const tensor::Communicator& world,
          const std::vector<int>& tensor_parallel_ranks);

  // This list is the same on all ranks.
  const std::vector<GlobalTensor>& tensors() const { return tensors_; }
  std::optional<size_t> find(const std::string& name) const;

  // Returns null if this rank holds no part of that global tensor.
  const LocalTensor* local_tensor(size_t id) const { return own_[id]; }

  // Returns the groups that this rank is in. Their order is the same on all ranks, so a loop of collectives over them
  // cannot deadlock.
  const std::deque<ReplicaGroup>& replicas() const { return replicas_; }

 private:
  // Maps the ranks of a replica group to this rank's tensors in that group.
  using Sets = std::map<std::vector<int>, std::vector<LocalTensor*>>;

  void list_parts(const std::vector<LocalTensor*>& parts, const ProcessGroup& world, Sets& sets);
  void join_replicas(const Sets& sets, const tensor::Communicator& world,
                     const std::vector<int>& tensor_parallel_ranks);

  std::vector<GlobalTensor> tensors_;
  std::vector<const LocalTensor*> own_;
  std::deque<ReplicaGroup> replicas_;
  std::map<std::string, size_t> ids_;  // by name
};

}  // namespace drawbar::engine
