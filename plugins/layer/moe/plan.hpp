#pragma once

#include <drawbar/sdk/layer.hpp>

#include "routing.hpp"

namespace drawbar::moe {

// Where the rows of one forward go. Each route is one *parcel*, a row. Parcels lie in order of the expert's number on
// its rank, then of that rank, then of the token. So each local expert has one all-to-all, which leaves its rows side
// by side. The plan is one int64 tensor, which `route` hands to `dispatch` and `combine`.
class Plan {
 public:
  // Tells the other ranks how many rows to expect.
  static sdk::Tensor make(const sdk::Call& call, const Routes& routes, int64_t experts);

  Plan(const sdk::Call& call, sdk::Tensor packed, int64_t experts);

  int64_t tokens() const { return std::ssize(starts_) - 1; }
  int64_t parcels() const { return std::ssize(parcel_of_route_); }
  int64_t local_experts() const { return std::ssize(sent_) / call_.size(); }
  int64_t rows_for(int64_t local_expert) const;

  const int64_t* starts() const { return starts_.data(); }
  std::span<const int64_t> parcel_of_route() const { return parcel_of_route_; }
  const int64_t* token_of_parcel() const { return token_of_parcel_.data(); }

  // Both take this rank's parcels, and the rows of each local expert.
  void send_out(const char* tag, sdk::Tensor parcels, std::span<const sdk::Tensor> rows) const;
  void bring_back(const char* tag, sdk::Tensor parcels, std::span<const sdk::Tensor> rows) const;

 private:
  void move(const char* tag, sdk::Tensor parcels, std::span<const sdk::Tensor> rows, bool is_outward) const;

  sdk::Call call_;
  std::span<int64_t> sent_;      // by local expert, then by rank
  std::span<int64_t> received_;  // likewise
  std::span<int64_t> starts_;
  std::span<int64_t> parcel_of_route_;
  std::span<int64_t> token_of_parcel_;
};

}  // namespace drawbar::moe
