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

inline drawbar_buffer part_of(drawbar_buffer buffer, Span span) {
  return drawbar_subrange(buffer, span.first, span.count);
}

// The part of one parameter that lies in some span.
struct Piece {
  int64_t parameter;
  int64_t offset;  // within the parameter
  Span span;
  bool ends_parameter;
};

// The parameters of one set of replicas, end to end and last first, which is about the order in which their
// gradients arrive. That line is cut into buckets, and each bucket into one equal shard for each rank.
class Layout {
 public:
  Layout(const drawbar_plan& plan, const drawbar_replicas& replicas, int64_t bucket_limit);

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
};

}  // namespace drawbar::sharding
