// Shards a list of parameters. A sharding plugin handles one dtype, so each dtype gets an instance of its own.
#pragma once

#include "engine/sharding_instance.hpp"

namespace drawbar::engine {

class ShardingPlan {
 public:
  // All ranks call. `members` are ascending indices of parameters, which are either all trainable or all frozen.
  ShardingPlan(const StepSettings& settings, Parameters& parameters, std::vector<size_t> members,
               const Catalog& catalog, Units& units, const tensor::Communicator& world);

  const std::vector<size_t>& members() const { return members_; }
  bool has(size_t parameter) const { return std::ranges::binary_search(members_, parameter); }
  const std::vector<Slice>& slices() const { return slices_; }

  // This rank's slices of one member, or null if the tensor is not a member.
  const std::vector<Slice>* slices_of(const LocalTensor& local) const;

  // These pass on the events of abi/sharding.h. Frozen parameters get only `publish`, after a load.
  void backward_begin(bool first, bool last);
  void gradient_ready(size_t parameter);
  void backward_end() { std::ranges::for_each(instances_, &ShardingInstance::backward_end); }
  void publish() { std::ranges::for_each(instances_, &ShardingInstance::publish); }

 private:
  std::vector<size_t> members_;
  std::deque<ShardingInstance> instances_;  // in the same order on all ranks, the largest first
  std::vector<Slice> slices_;
  std::unordered_map<const LocalTensor*, std::vector<Slice>> slices_by_tensor_;
};

}  // namespace drawbar::engine
