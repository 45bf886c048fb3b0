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

  // These take the writes to some gathered parameters, or to all whole ones. Before an update it leaves out a table
  // that the update works on in place, since reading all of it would take longer than the step.
  void take(const std::vector<size_t>& indices);
  void take_whole(bool is_before_update);

  // These are the events of Units::Watcher.
  void opened(size_t unit, Use use);
  void closing(size_t unit, Use use);

 private:
  // Checksums that a GPU may still be computing.
  struct Reading {
    std::vector<size_t> indices;
    at::Tensor checksums;
    bool is_baseline;
  };

  void read(std::vector<size_t> indices, bool is_baseline);
  // A current reading is of the values that the weights have now.
  void judge_readings(bool is_last_current);
  void judge(size_t index, uint64_t checksum, bool is_current);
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
