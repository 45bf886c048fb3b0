// DeepSpeed's curriculum sampler, which draws batches from the samples that are easy enough.
#pragma once

#include "data/difficulty_index.hpp"
#include "data/position.hpp"
#include "drawbar/curriculum.hpp"

namespace drawbar::data {

// Draws global batches from the samples that all metrics admit. Each draw picks a cluster in proportion to its size and
// takes that cluster's next sample, so no sample comes twice before its whole cluster has come once. All that lasts
// between batches is the list of clusters, which the caller keeps.
class Sampler {
 public:
  Sampler(const config::Curricula& curricula, size_t samples, uint64_t seed);

  std::vector<size_t> draw(int64_t batch, int64_t size, const Difficulties& difficulties,
                           std::vector<Cluster>& clusters);

 private:
  void admit(const std::vector<Cluster>& clusters);
  void admit_next(const std::vector<int64_t>& limits);
  [[noreturn]] void refuse_empty(int64_t batch, const Difficulties& difficulties) const;

  std::vector<DifficultyIndex> indices_;
  std::string origin_;
  size_t samples_;
  uint64_t seed_;

  // These members are derived from the clusters. The clusters lie end to end in the order of their admission, which for
  // a single metric is the order of its index.
  std::vector<std::vector<int64_t>> limits_;
  std::vector<int64_t> ends_;
  std::vector<size_t> order_;
  std::vector<uint16_t> votes_;  // for each sample, how many metrics admit it
};

}  // namespace drawbar::data
