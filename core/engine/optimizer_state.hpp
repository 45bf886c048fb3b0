// Stores the fp32 master weights and the optimizer's state, for this rank's slices of one parameter group.
#pragma once

#include <map>

#include "engine/slice.hpp"
#include "host/optimizer.hpp"

namespace drawbar::engine {

// One flat array of the store: the master or one slot of one slice.
struct StateShard {
  const LocalTensor* local;
  const char* slot;    // null for the master
  const char* schema;  // the optimizer's state_schema
  int64_t offset;      // within the local tensor
  at::Tensor values;
  bool is_scalar;   // the slot has one value for the whole parameter
  bool is_primary;  // over all ranks, the primary shards hold each value once
};

class OptimizerState {
 public:
  struct Entry {
    Slice slice;
    const Parameter* parameter;
    at::Tensor weight;              // the slice's, or a copy on the state's device
    at::Tensor master;              // `weight` itself if that is fp32
    std::vector<at::Tensor> slots;  // undefined where the parameter does not use one
  };

  // Asks the optimizer what each parameter needs. Nothing is allocated yet.
  OptimizerState(const host::Optimizer& optimizer, const Parameters& parameters, const std::vector<size_t>& members);

  bool has(size_t parameter) const { return members_.contains(parameter); }
  const drawbar_needs& needs(size_t parameter) const { return members_.at(parameter).needs; }
  std::vector<drawbar_slot> slots_of(size_t parameter) const;

  // Once: makes a master from the weight, and zeroed slots, for each slice.
  void allocate(const std::vector<Slice>& slices, at::Device device);
  at::Device device() const { return device_; }
  const std::vector<Entry>& entries() const { return entries_; }

  // These are views, so a checkpoint can be read into them.
  std::vector<StateShard> shards() const;
  std::vector<StateShard> shards_of(size_t parameter) const;

  void copy_masters_to_weights() const;

  // After the program has written to a parameter.
  void copy_weight_to_masters(size_t parameter) const;

 private:
  struct Member {
    const Parameter* parameter;
    drawbar_needs needs;
    std::vector<size_t> entries{};
  };

  std::vector<at::Tensor> allocate_array(const std::vector<Slice>& slices, size_t array_number,
                                         const std::function<bool(const Slice&)>& is_wanted) const;
  void allocate_slot(const std::vector<Slice>& slices, size_t slot);
  void list_shards(const Entry& entry, std::vector<StateShard>& shards) const;

  const host::Optimizer* optimizer_;
  at::Device device_ = at::kCPU;
  std::map<size_t, Member> members_;
  std::vector<Entry> entries_;
};

}  // namespace drawbar::engine
