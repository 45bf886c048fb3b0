#pragma once

#include <vector>

namespace drawbar {

// DeepSpeed's `mpu`. The ranks of a tensor-parallel group hold parts of one model, and work on the same samples. Data
// parallelism runs across the groups. A layout that does not fit the ranks throws InputError when it is first used.
class ModelParallel {
 public:
  ModelParallel() = default;

  // Makes tensor-parallel groups of `size` consecutive ranks.
  explicit ModelParallel(int size) : size_(size) {}

  // Takes any groups of equal size. Sorting them by their n-th rank must give the same order for every n.
  explicit ModelParallel(std::vector<std::vector<int>> groups);

  // This rank's index in its tensor-parallel group, and that group's size and ranks.
  int rank() const;
  int size() const { return size_; }
  std::vector<int> members() const;

  // This rank's index in its data-parallel group, and that group's size and ranks.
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
