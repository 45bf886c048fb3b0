#pragma once

#include <drawbar/abi/sharding.h>

#include <vector>

namespace drawbar::sharding {

// A range of a Layout.
struct Span {
  int64_t first = 0;
  int64_t count = 0;

  int64_t end() const { return first + count; }
};

// `buffer` starts at `origin`.
inline drawbar_buffer part_of(drawbar_buffer buffer, Span span, int64_t origin = 0) {
  return drawbar_subrange(buffer, span.first - origin, span.count);
}

// The part of one parameter that lies in some span.
struct Piece {
  int64_t parameter;
  int64_t offset;  // within the parameter
  Span span;
  bool ends_parameter;
};

// Parameters that share buckets with no others.
struct Section {
  Span span;
  std::vector<Span> buckets;
};

// The parameters of one set of replicas, end to end in sections. Within each they lie last first, which is about the
// order in which their gradients arrive. A section is cut into buckets, and each bucket into one equal shard for each
// rank.
class Layout {
 public:
  // Each list of `sections` is ascending.
  Layout(const drawbar_plan& plan, const drawbar_replicas& replicas, int64_t bucket_limit,
         const std::vector<std::vector<int64_t>>& sections);

  // All in one section.
  Layout(const drawbar_plan& plan, const drawbar_replicas& replicas, int64_t bucket_limit)
      : Layout(plan, replicas, bucket_limit, {{replicas.parameters, replicas.parameters + replicas.parameter_count}}) {}

  const std::vector<Section>& sections() const { return sections_; }
  int64_t size() const { return size_; }
  const std::vector<Piece>& parameters() const { return parameters_; }
  const std::vector<Span>& buckets() const { return buckets_; }
  Span own_shard(Span bucket) const;
  std::vector<Piece> pieces_in(Span span) const;

 private:
  int rank_;
  int ranks_;
  int64_t size_ = 0;
  std::vector<Piece> parameters_;
  std::vector<Span> buckets_;
  std::vector<Section> sections_;
};

}  // namespace drawbar::sharding
