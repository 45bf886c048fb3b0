// Stores the fp32 master weights and the optimizer's state, for this rank's share of one parameter group.
#pragma once

#include <map>

#include "engine/slice.hpp"
#include "host/optimizer.hpp"
#include "tensor/disk.hpp"

namespace drawbar::engine {

// A slice with its master.
struct MasterSlice : Slice {
  at::Tensor staged;  // `weight`, or a copy of it on the state's device, unless that is a GPU with a master
  at::Tensor master;  // `staged` itself if that is fp32, or if the optimizer wants no master

  // Returns the `length` elements that start at the parameter's element `first`.
  MasterSlice part(int64_t first, int64_t length) const;

  void copy_master_to_weight() const;
};

// A slice or a gathered block: the elements of a parameter that the optimizer gets in one piece.
struct Range {
  size_t parameter;
  int64_t offset;
  int64_t count;
  bool is_primary;
};

// The master of one slice, or one slot of one range. A slot is a kind of optimizer state, such as Adam's `exp_avg`.
struct StateShard {
  const LocalTensor* local;
  const char* slot;    // null for the master
  const char* schema;  // the optimizer's state_schema
  int64_t offset;      // within the local tensor, or within `own_shape`
  at::Tensor values;
  bool is_primary;  // over all ranks, the primary shards hold each value once

  // The shape of a slot that does not have a value for each element of the local tensor. It is empty for a scalar.
  std::optional<std::vector<int64_t>> own_shape{};
};

class OptimizerState {
 public:
  // Asks the optimizer what each parameter needs. Nothing is allocated yet. With a disk, per-element state
  // goes there, except that of a table whose update touches only some rows.
  OptimizerState(const host::Optimizer& optimizer, const Parameters& parameters, const std::vector<size_t>& members,
                 tensor::Disk* disk);

  const drawbar_needs& needs(size_t parameter) const { return members_.at(parameter).needs; }

  // The names of the slots that the parameter uses, with their `own_shape`.
  std::map<std::string, std::optional<std::vector<int64_t>>> slots_of(size_t parameter) const;

  // Call each once, in this order. Masters start as the weights, and slots as zeros. Each range gets its slots,
  // which are undefined where the parameter does not use one.
  const std::vector<MasterSlice>& allocate_masters(const std::vector<Slice>& slices, at::Device device);
  std::vector<std::vector<at::Tensor>> allocate_slots(const std::vector<Range>& ranges);
  at::Device device() const { return device_; }

  // These are views, so a checkpoint can be read into them.
  std::vector<StateShard> shards() const;
  const std::vector<StateShard>& shards_of(size_t parameter) const { return members_.at(parameter).shards; }
  const std::vector<MasterSlice>& masters() const { return masters_; }

 private:
  struct Member {
    const Parameter* parameter;
    drawbar_needs needs;
    std::vector<StateShard> shards{};
  };

  std::vector<at::Tensor> allocate_array(const std::vector<Range>& ranges, drawbar_type type, size_t array_number,
                                         bool is_per_element) const;
  std::optional<std::vector<int64_t>> own_shape(const Member& member, size_t slot) const;

  const host::Optimizer* optimizer_;
  tensor::Disk* disk_;
  at::Device device_ = at::kCPU;
  std::map<size_t, Member> members_;
  std::vector<MasterSlice> masters_;
};

}  // namespace drawbar::engine
