// Finds the program's writes to the model's weights, and copies them into the shards and the master weights.
//
// A write that autograd sees changes the tensor's version or its memory, which is cheap to check. A write through
// `.data` changes neither, so it is found by a search of the values:
//   - on the CPU, by comparing the weight with this rank's masters, or with its shards if it is frozen;
//   - if those are on NVMe, by a checksum of the weight;
//   - on a GPU, by checksums that a kernel computes.
#pragma once

#include "access/checksums.hpp"
#include "engine/sharded_model.hpp"

namespace drawbar::access {

class EditFinder {
 public:
  enum class Search : uint8_t { version_only, values_too };

  EditFinder(const engine::StepSettings& settings, engine::ShardedModel& model);
  EditFinder(EditFinder&&) = delete;

  // These take over whatever the program has written to one parameter, or to any, since the last call.
  void take_edit(size_t index, Search search);
  void take_all_edits();

  // These are the step's hooks of the same names.
  void before_norm();
  void before_update();
  void after_update();

 private:
  // On a GPU, only the weights whose checksum has changed are searched.
  Search routine_search() const { return gpu_checksums_ ? Search::version_only : Search::values_too; }

  void update_checksum(size_t index);
  bool differs_from_slices(size_t index) const;
  void copy_to_slices(size_t index) const;

  engine::ShardedModel* model_;
  engine::Parameters* parameters_;
  std::vector<std::vector<const engine::MasterSlice*>> masters_;  // by trainable parameter
  std::vector<std::optional<std::string>> nvme_checksums_;        // by parameter; set if its slices are on NVMe
  std::optional<WeightChecksums> gpu_checksums_;
};

}  // namespace drawbar::access
