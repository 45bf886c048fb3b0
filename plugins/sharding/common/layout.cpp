#include "layout.hpp"

#include <algorithm>
#include <ranges>

namespace drawbar::sharding {
namespace {

// Parameters and shards start on a cache line in every weight type.
constexpr int64_t alignment = 32;

// A model is cut into about this many buckets, so that only a small share of its gradients is ever in flight.
constexpr int64_t wanted_buckets = 8;
constexpr int64_t smallest_bucket = int64_t{1} << 16;
constexpr int64_t largest_bucket_on_cpu = int64_t{1} << 21;
constexpr int64_t largest_bucket_on_gpu = int64_t{1} << 25;

int64_t round_up(int64_t value, int64_t multiple) { return (value + multiple - 1) / multiple * multiple; }

Span share_of(Span span, const Group& group) {
  const int64_t count = span.count / group.size;
  return {span.first + (group.rank * count), count};
}

}  // namespace

Layout::Layout(const drawbar_plan& plan, const Replicas& replicas, int64_t bucket_limit,
               const std::vector<std::vector<int64_t>>& flats)
    : replicas_(replicas) {
  const int64_t multiple = alignment * replicas.within.size * replicas.across.size;
  for (const std::vector<int64_t>& members : flats) {
    const int64_t first = size_;
    for (const int64_t parameter : members | std::views::reverse) {
      const Span span{size_, plan.parameters[parameter]->count};
      parameters_.push_back({.parameter = parameter, .offset = 0, .span = span, .ends_parameter = true});
      size_ = round_up(span.end(), alignment);
    }
    size_ = round_up(size_, multiple);
    flats_.push_back({{first, size_ - first}, {}});
  }
  const int64_t largest_bucket = plan.device.type == DRAWBAR_CPU ? largest_bucket_on_cpu : largest_bucket_on_gpu;
  const int64_t wanted = std::min(bucket_limit, std::clamp(size_ / wanted_buckets, smallest_bucket, largest_bucket));
  const int64_t bucket_size = std::max(multiple, wanted / multiple * multiple);
  for (FlatParameter& flat : flats_) {
    for (int64_t first = flat.span.first; first < flat.span.end(); first += bucket_size)
      flat.buckets.push_back(buckets_.emplace_back(first, std::min(bucket_size, flat.span.end() - first)));
  }
}

Span Layout::own_shard(Span bucket) const { return share_of(bucket, replicas_.within); }
Span Layout::updated_part(Span bucket) const { return share_of(own_shard(bucket), replicas_.across); }

std::vector<Fragment> Layout::fragments_in(Span span) const {
  std::vector<Fragment> fragments;
  auto whole = std::ranges::upper_bound(parameters_, span.first, {}, [](const Fragment& p) { return p.span.end(); });
  for (; whole != parameters_.end() && whole->span.first < span.end(); ++whole) {
    const int64_t first = std::max(span.first, whole->span.first);
    const int64_t end = std::min(span.end(), whole->span.end());
    fragments.push_back({.parameter = whole->parameter,
                         .offset = first - whole->span.first,
                         .span = {first, end - first},
                         .ends_parameter = end == whole->span.end()});
  }
  return fragments;
}

}  // namespace drawbar::sharding
