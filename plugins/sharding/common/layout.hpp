// Lays parameters out in one flat index space, and cuts that into buckets and each bucket into one shard per rank.
#pragma once

#include <vector>

#include "replicas.hpp"

namespace drawbar::sharding {

// A range of elements in a Layout.
struct Span {
  int64_t first = 0;
  int64_t count = 0;

  int64_t end() const { return first + count; }
};

// The part of `buffer` that holds `span`. `origin` is the layout's index of the buffer's first element.
inline drawbar_buffer part_of(drawbar_buffer buffer, Span span, int64_t origin = 0) {
  return drawbar_subrange(buffer, span.first - origin, span.count);
}

// The part of one parameter that lies in some span.
struct Fragment {
  int64_t parameter;
  int64_t offset;  // the index of its first element within the parameter
  Span span;
  bool ends_parameter;
};

// Parameters that lie end to end in one buffer, as in FSDP. No bucket crosses its ends.
struct FlatParameter {
  Span span;
  std::vector<Span> buckets;
};

// The parameters of one set of replicas, as a series of flat parameters. Within each they lie in reverse order, which
// is about the order in which their gradients arrive.
class Layout {
 public:
  // `flats` lists the parameters of each flat parameter, in ascending order.
  Layout(const drawbar_plan& plan, const Replicas& replicas, int64_t bucket_limit,
         const std::vector<std::vector<int64_t>>& flats);

  // This form puts all parameters into one flat parameter.
  Layout(const drawbar_plan& plan, const Replicas& replicas, int64_t bucket_limit)
      : Layout(plan, replicas, bucket_limit, {{replicas.parameters.begin(), replicas.parameters.end()}}) {}

  const Replicas& replicas() const { return replicas_; }
  const std::vector<FlatParameter>& flats() const { return flats_; }
  int64_t size() const { return size_; }
  const std::vector<Fragment>& parameters() const { return parameters_; }
  const std::vector<Span>& buckets() const { return buckets_; }

  // This rank keeps `own_shard` of a bucket, and updates `updated_part`. They differ only under hybrid sharding.
  Span own_shard(Span bucket) const;
  Span updated_part(Span bucket) const;
  std::vector<Fragment> fragments_in(Span span) const;

 private:
  Replicas replicas_;
  int64_t size_ = 0;
  std::vector<Fragment> parameters_;
  std::vector<Span> buckets_;
  std::vector<FlatParameter> flats_;
};

}  // namespace drawbar::sharding
