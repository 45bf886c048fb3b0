#pragma once

#include <vector>

namespace drawbar {

// DeepSpeed's `mpu`. The ranks of a tensor-parallel group hold parts of one model, and work on the same samples. Data
// parallelism runs across the groups. A layout that does not fit the ranks throws InputError when it is first used.
class ModelParallel {
 public:
  ModelParallel() = default;

  // Groups of `size` consecutive ranks.
  explicit ModelParallel(int size) : size_(size) {}

  // Any groups of one size. The n-th ranks of all groups must come in the same order as the first.
  explicit ModelParallel(std::vector<std::vector<int>> groups);

  // This rank's place in its tensor-parallel group, and that group's ranks.
  int rank() const;
  int size() const { return size_; }
  std::vector<int> members() const;

  // The same for the ranks that have this rank's place in the other groups.
  int data_rank() const;
  int data_size() const;
  std::vector<int> data_members() const;

  bool operator==(const ModelParallel& other) const { return groups() == other.groups(); }

 private:
  std::vector<std::vector<int>> groups() const;

  int size_ = 1;
  std::vector<std::vector<int>> groups_;
};

}  // namespace drawbar
