// Finds the program's writes to the model's weights, and copies them into the shards and the master weights.
//
// One rule serves all devices and all ways of writing: a weight has been written if its checksum is no longer the one
// that the engine remembers. Whole weights are checked before each update and save, and sharded ones before their unit
// is resharded. A tensor that has been given other memory is followed there first.
#pragma once

#include "access/marks.hpp"

namespace drawbar::access {

class EditFinder {
 public:
  using Use = engine::Units::Use;

  EditFinder(const engine::StepSettings& settings, engine::ShardedModel& model, Marks& marks);

  // Remembers the checksums. Call it whenever the engine has changed the weights; frozen ones change only in a load.
  void remember(bool is_after_load);

  // These take the writes to some gathered parameters, or to all whole ones.
  void take(const std::vector<size_t>& indices);
  void take_whole() { take(whole_weights(false)); }

  // Does the same for sharded parameters without waiting for a GPU, if their shards are on it too. TRL gathers its head
  // twice in each step.
  void take_sharded(const std::vector<size_t>& indices);

  // These two do that for an update, round its wait for the GPU.
  void before_wait() { start_taking(whole_weights(true)); }
  void after_wait() { judge_readings(); }

  // Says whether the program has written in place to a gathered unit, and takes nothing.
  bool has_write(size_t unit);

  // These are the events of Units::Watcher.
  void opened(size_t unit, Use use);
  void closing(size_t unit, Use use);

 private:
  enum class Purpose : uint8_t {
    baseline,
    current,  // the weights are still gathered, with those values
    copied,   // the shards have been given those values already
    past,
  };

  // Checksums that a GPU may still be computing.
  struct Reading {
    std::vector<size_t> indices;
    at::Tensor checksums;
    Purpose purpose;
  };

  std::vector<size_t> whole_weights(bool is_for_update);
  void start_taking(const std::vector<size_t>& indices);
  void read(std::vector<size_t> indices, Purpose purpose);
  void judge_readings();
  void judge(size_t index, uint64_t checksum, Purpose purpose);
  bool is_offloaded(size_t index) const;
  void follow_memory(size_t index);
  void copy_to_slices(size_t index);

  engine::ShardedModel* model_;
  engine::Parameters* parameters_;
  Marks* marks_;
  std::vector<std::vector<const engine::MasterSlice*>> masters_;  // by trainable parameter

  // The optimizer updates these weights where the model reads them, so a write needs no copy and nothing is remembered.
  // Their checksums are only compared between the ranks.
  std::vector<bool> is_in_place_;
  std::vector<std::optional<uint64_t>> remembered_;
  std::vector<bool> has_baseline_;  // the checksum is remembered, or among the readings
  std::vector<Reading> readings_;
};

}  // namespace drawbar::access
