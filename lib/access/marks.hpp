// Makes sure that all replicas have changed a tensor alike. Each takes only its own shard of a change, so different
// changes would leave a mixture of them.
#pragma once

#include "engine/sharded_model.hpp"

namespace drawbar::access {

// A mark is a number that stands for a rank's changes since the last check. It is 0 for none.
class Marks {
 public:
  enum class Of : uint8_t { weight, gradient, state };

  explicit Marks(const engine::ShardedModel& model);

  uint64_t& at(Of what, size_t parameter) { return marks_[parameter][static_cast<size_t>(what)]; }

  // Adds one more change to the mark, so that it tells their order too.
  void add(Of what, size_t parameter, uint64_t change);

  // Throws on all replicas of a parameter if their marks differ, and else clears the marks. `of_all_gradients` counts
  // as a change to each gradient. All ranks call.
  void check(uint64_t of_all_gradients = 0);

  // Forgets changes that have been overwritten.
  void clear(Of what);

 private:
  void check_trained_elsewhere() const;

  const engine::ShardedModel* model_;
  std::vector<const engine::LocalTensor*> trained_elsewhere_;                // these get gradients, but are in no group
  std::vector<std::array<uint64_t, 3>> marks_;                               // by parameter
  std::vector<std::pair<const ProcessGroup*, std::vector<size_t>>> shared_;  // each replica group, with its parameters
};

}  // namespace drawbar::access
