// The host table of abi/sharding.h: the memory, copies and collectives that a sharding plugin asks for.
#pragma once

#include <drawbar/abi/sharding.h>

#include <map>

#include "engine/slice.hpp"
#include "engine/step_settings.hpp"
#include "host/callbacks.hpp"
#include "tensor/communicator.hpp"

// A communicator for the plugin. It keeps the buffers of unfinished collectives alive.
struct drawbar_channel {
  drawbar::tensor::Communicator communicator;
  std::map<drawbar_ticket, std::array<at::Tensor, 2>> in_flight{};
};

namespace drawbar::engine {

// Does what a sharding plugin asks for through its host table, after checking that it may.
class ShardingHost : public host::Callbacks<ShardingHost, drawbar_engine> {
 public:
  // One parameter of the plan.
  struct Planned {
    size_t index;
    int copies;  // see ReplicaGroup
  };

  ShardingHost(const StepSettings& settings, Parameters& parameters, std::vector<Planned> planned,
               tensor::Communicator transport, const drawbar_types& types);
  ShardingHost(ShardingHost&&) = delete;

  const drawbar_sharding_host& table() const { return table_; }

  // Returns the slices that the plugin has claimed for this rank.
  std::vector<Slice> end_planning();

 private:
  void allocate(drawbar_type type, int64_t count, int32_t memory, drawbar_buffer* buffer);
  void release(drawbar_buffer buffer);
  void zero(drawbar_buffer buffer);
  void copy(drawbar_buffer to, drawbar_buffer from, int32_t add);
  void place_weight(int64_t parameter, drawbar_buffer weight);
  void withdraw_weight(int64_t parameter);
  void restore_weight(int64_t parameter, drawbar_buffer weight);
  void claim(const drawbar_claim* given);
  void split(drawbar_channel* parent, const int32_t* members, int32_t count, drawbar_channel** channel);
  void read_gradient(int64_t parameter, int64_t offset, drawbar_buffer to, int32_t add);
  void drop_gradient(int64_t parameter);
  void start(drawbar_channel* channel, const drawbar_collective* given, drawbar_ticket* ticket);
  void test(drawbar_channel* channel, drawbar_ticket ticket, int32_t* done);
  void wait(drawbar_channel* channel, drawbar_ticket ticket);

  at::Tensor tensor_of(const drawbar_buffer& buffer) const;
  at::Tensor memory_of(const drawbar_buffer& buffer) const;
  at::Tensor synced_tensor_of(const drawbar_buffer& buffer) const;
  at::Tensor checked_flat_weight(const Parameter& parameter, const drawbar_buffer& weight) const;
  Parameter& parameter_with(int64_t index, int64_t offset, int64_t count) const;

  const StepSettings* settings_;
  Parameters* parameters_;
  std::vector<Planned> planned_;
  tensor::Communicator transport_;
  at::ScalarType weight_type_;
  at::Device device_;
  drawbar_sharding_host table_;
  std::map<uintptr_t, at::Tensor> allocations_;
  std::deque<drawbar_channel> channels_;
  std::vector<Slice> slices_;
  bool is_planning_ = true;
};

}  // namespace drawbar::engine
