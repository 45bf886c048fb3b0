#pragma once

#include <deque>
#include <map>

#include "drawbar/model.hpp"
#include "drawbar/process_group.hpp"
#include "host/communicator.hpp"

namespace drawbar::engine {

enum class Role : uint8_t { trainable, frozen, buffer };

// A tensor of this rank's model, as a box of a whole tensor. Most boxes are the whole.
struct Holding {
  std::vector<std::string> names;  // several if it is tied; the first is the whole tensor's
  at::Tensor tensor;
  Role role;
  bool is_part = false;  // not every rank need hold it
  std::vector<int64_t> whole_shape{};
  std::vector<int64_t> offsets{};

  std::function<at::Tensor()> make{};  // if it is deferred

  // Known once there is a catalog.
  const ProcessGroup* replicas = nullptr;
  size_t id = 0;      // of the whole tensor, the same on all ranks
  int64_t start = 0;  // the elements in the whole tensor's earlier boxes

  const std::string& name() const { return names[0]; }
  bool is_whole() const { return tensor.sizes() == whole_shape; }

  // Called by all replicas: the first one's values, made if need be. They may be the tensor itself.
  at::Tensor first_values(at::Device device) const;

  // This box of a tensor of the whole shape.
  at::Tensor box_of(const at::Tensor& whole) const;
};

// One for each distinct tensor of the model, in its order.
std::deque<Holding> holdings_of(const NamedTensors& model);

// Ranks that hold the same boxes.
struct Replicas {
  host::Communicator communicator;
  ProcessGroup group;
  std::vector<Holding*> holdings;
  int copies;  // how many of them work on this rank's samples, and so get the same gradients
};

// The whole tensors of all ranks, and who holds which box of them.
class Catalog {
 public:
  struct Whole {
    std::vector<std::string> names;
    std::vector<int64_t> shape;
    Role role;
    at::ScalarType type;  // before the engine's cast
  };

  // Called by all ranks. Throws InputError if their models do not fit together.
  Catalog(std::deque<Holding>& holdings, const host::Communicator& world, const ModelParallel& layout);

  // By id.
  const std::vector<Whole>& tensors() const { return tensors_; }
  std::optional<size_t> find(const std::string& name) const;

  // Null if this rank holds no box of it.
  const Holding* holding_of(size_t id) const { return own_[id]; }

  // Those that this rank is among. All ranks have theirs in one order, so they can work through them in turn.
  const std::deque<Replicas>& replicas() const { return replicas_; }

 private:
  using Sets = std::map<std::vector<int>, std::vector<Holding*>>;

  void list_parts(const std::vector<Holding*>& parts, const ProcessGroup& world, Sets& sets);
  void join_replicas(const Sets& sets, const host::Communicator& world, const ModelParallel& layout);

  std::vector<Whole> tensors_;
  std::vector<const Holding*> own_;
  std::deque<Replicas> replicas_;
};

}  // namespace drawbar::engine
