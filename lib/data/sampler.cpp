#include "data/sampler.hpp"

#include <algorithm>
#include <random>

#include "data/permutation.hpp"
#include "drawbar/error.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::data {

Sampler::Sampler(const config::Curricula& curricula, size_t samples, uint64_t seed) : samples_(samples), seed_(seed) {
  for (const config::Curriculum& metric : curricula.by_batch) {
    if (!metric.index_to_sample) continue;
    indices_.emplace_back(metric, samples);
    origin_ = metric.origin;
  }
}

std::vector<size_t> Sampler::draw(int64_t batch, int64_t size, const Difficulties& difficulties,
                                  std::vector<Cluster>& clusters) {
  std::vector<int64_t> limits(indices_.size());
  std::ranges::transform(indices_, limits.begin(), [&](const DifficultyIndex& index) {
    return index.admitted_by(difficulties.at(index.name()));
  });
  // After the difficulty falls, the old clusters are dropped, since they hold samples that are now too hard.
  if (!clusters.empty() && !std::ranges::equal(clusters.back().limits, limits, std::less_equal())) clusters.clear();
  if (clusters.empty() || clusters.back().limits != limits) clusters.push_back({limits, batch});
  admit(clusters);
  if (ends_.back() == 0) refuse_empty(batch, difficulties);

  std::seed_seq seeds{seed_, seed_ >> 32U, static_cast<uint64_t>(batch)};
  std::mt19937_64 random(seeds);
  std::vector<size_t> drawn(static_cast<size_t>(size));
  for (size_t& sample : drawn) {
    const auto ticket = static_cast<int64_t>(random() % static_cast<uint64_t>(ends_.back()));
    const auto number = static_cast<size_t>(std::ranges::upper_bound(ends_, ticket) - ends_.begin());
    const int64_t first = number > 0 ? ends_[number - 1] : 0;
    const auto members = static_cast<uint64_t>(ends_[number] - first);
    const auto turn = static_cast<uint64_t>(clusters[number].drawn++);
    const uint64_t stream = (static_cast<uint64_t>(clusters[number].first_batch) << 32U) + (turn / members);
    const int64_t place = first + static_cast<int64_t>(Permutation(members, seed_, stream)(turn % members));
    sample = indices_.size() == 1 ? indices_[0].sample_at(place) : order_[static_cast<size_t>(place)];
  }
  return drawn;
}

void Sampler::admit(const std::vector<Cluster>& clusters) {
  if (std::ranges::mismatch(limits_, clusters, {}, {}, &Cluster::limits).in1 != limits_.end()) {
    limits_.clear();
    ends_.clear();
    order_.clear();
    votes_.clear();
  }
  while (limits_.size() < clusters.size()) admit_next(clusters[limits_.size()].limits);
}

void Sampler::admit_next(const std::vector<int64_t>& limits) {
  if (indices_.size() > 1) {
    votes_.resize(samples_);
    for (size_t metric = 0; metric < indices_.size(); ++metric) {
      for (int64_t place = limits_.empty() ? 0 : limits_.back()[metric]; place < limits[metric]; ++place) {
        const size_t sample = indices_[metric].sample_at(place);
        if (++votes_[sample] == indices_.size()) order_.push_back(sample);
      }
    }
  }
  ends_.push_back(indices_.size() == 1 ? limits[0] : std::ssize(order_));
  limits_.push_back(limits);
}

void Sampler::refuse_empty(int64_t batch, const Difficulties& difficulties) const {
  std::string message = origin_ + ": no sample is easy enough for batch " + std::to_string(batch) + ", where";
  for (const DifficultyIndex& index : indices_) {
    message += " " + util::quote(index.name()) + " is " + std::to_string(difficulties.at(index.name())) +
               " (the easiest sample needs " + std::to_string(index.easiest()) + ")";
  }
  throw InputError(message + R"(; raise "min_difficulty", which is rounded down to a multiple of "difficulty_step")");
}

}  // namespace drawbar::data
