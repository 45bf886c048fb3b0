// The dispatch plan of one MoE forward: how tokens are permuted, and the all-to-alls that take them to the experts and
// back.
#pragma once

#include <drawbar/sdk/layer.hpp>

#include "routing.hpp"

namespace drawbar::moe {

// The permuted tensor has one row for each route, sorted by the expert's local index, then by its rank, then by token.
// So each local expert needs one all-to-all, which leaves its rows contiguous. The plan is stored in one int64 tensor,
// which `route` hands to `dispatch` and `combine`.
class Plan {
 public:
  // Builds the plan's tensor. It runs an all-to-all that tells the other ranks how many rows to expect.
  static sdk::Tensor make(const sdk::Call& call, const Routes& routes, int64_t experts);

  Plan(const sdk::Call& call, sdk::Tensor packed, int64_t experts);

  int64_t tokens() const { return std::ssize(starts_) - 1; }
  int64_t route_count() const { return std::ssize(position_of_route_); }
  int64_t local_experts() const { return std::ssize(sent_) / call_.size(); }
  int64_t rows_for(int64_t local_expert) const;

  const int64_t* starts() const { return starts_.data(); }
  std::span<const int64_t> position_of_route() const { return position_of_route_; }
  const int64_t* token_at_position() const { return token_at_position_.data(); }

  // Both take this rank's permuted tensor, and the rows of each local expert.
  void send_to_experts(const char* tag, sdk::Tensor permuted, std::span<const sdk::Tensor> rows) const;
  void receive_from_experts(const char* tag, sdk::Tensor permuted, std::span<const sdk::Tensor> rows) const;

 private:
  void all_to_all(const char* tag, sdk::Tensor permuted, std::span<const sdk::Tensor> rows, bool is_to_experts) const;

  sdk::Call call_;
  std::span<int64_t> sent_;      // row counts, indexed by local expert and then by rank
  std::span<int64_t> received_;  // row counts, indexed in the same way
  std::span<int64_t> starts_;
  std::span<int64_t> position_of_route_;
  std::span<int64_t> token_at_position_;
};

}  // namespace drawbar::moe
