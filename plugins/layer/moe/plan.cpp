#include "plan.hpp"

#include <numeric>
#include <utility>

namespace drawbar::moe {

// The tensor holds the number of tokens, and then the five lists.
Plan::Plan(const sdk::Call& call, sdk::Tensor packed, int64_t experts) : call_(call) {
  std::span<int64_t> rest = packed.values<int64_t>();
  const auto take = [&](int64_t count) {
    sdk::require(count >= 0 && count <= std::ssize(rest), "the plan is not one from this layer's route");
    return std::exchange(rest, rest.subspan(static_cast<size_t>(count))).first(static_cast<size_t>(count));
  };
  starts_ = take(take(1)[0] + 1);
  sent_ = take(experts);
  received_ = take(experts);
  position_of_route_ = take(std::ssize(rest) / 2);
  token_at_position_ = rest;
}

sdk::Tensor Plan::make(const sdk::Call& call, const Routes& routes, int64_t experts) {
  const int64_t length = 1 + std::ssize(routes.starts) + (2 * experts) + (2 * std::ssize(routes.experts));
  const sdk::Tensor packed = call.make(DRAWBAR_INT64, sdk::host_memory, {length});
  packed.values<int64_t>()[0] = std::ssize(routes.starts) - 1;
  const Plan plan(call, packed, experts);
  std::ranges::copy(routes.starts, plan.starts_.begin());

  const int64_t local = plan.local_experts();
  const auto index_of = [&](int64_t expert) {
    return static_cast<size_t>((expert % local * call.size()) + (expert / local));
  };
  std::vector<int64_t> outgoing(static_cast<size_t>(experts));
  std::vector<int64_t> incoming(outgoing.size());
  for (const int64_t expert : routes.experts) ++outgoing[static_cast<size_t>(expert)];
  const std::vector<int64_t> each(static_cast<size_t>(call.size()), local);
  drawbar_collective counts =
      drawbar_describe(DRAWBAR_ALL_TO_ALL, "MoE counts", {outgoing.data(), experts, DRAWBAR_INT64, sdk::host_memory},
                       {incoming.data(), experts, DRAWBAR_INT64, sdk::host_memory});
  counts.send_counts = counts.receive_counts = each.data();
  call.exchange({&counts, 1});
  for (size_t i = 0; i < outgoing.size(); ++i) {
    plan.sent_[index_of(static_cast<int64_t>(i))] = outgoing[i];
    plan.received_[index_of(static_cast<int64_t>(i))] = incoming[i];
  }

  std::vector<int64_t> next(outgoing.size());
  std::exclusive_scan(plan.sent_.begin(), plan.sent_.end(), next.begin(), int64_t{0});
  for (size_t route = 0, token = 0; route < routes.experts.size(); ++route) {
    while (std::cmp_less_equal(routes.starts[token + 1], route)) ++token;
    const int64_t position = next[index_of(routes.experts[route])]++;
    plan.position_of_route_[route] = position;
    plan.token_at_position_[static_cast<size_t>(position)] = static_cast<int64_t>(token);
  }
  return packed;
}

int64_t Plan::rows_for(int64_t local_expert) const {
  const auto first = received_.begin() + (local_expert * call_.size());
  return std::reduce(first, first + call_.size());
}

void Plan::send_to_experts(const char* tag, sdk::Tensor permuted, std::span<const sdk::Tensor> rows) const {
  all_to_all(tag, permuted, rows, true);
}

void Plan::receive_from_experts(const char* tag, sdk::Tensor permuted, std::span<const sdk::Tensor> rows) const {
  all_to_all(tag, permuted, rows, false);
}

void Plan::all_to_all(const char* tag, sdk::Tensor permuted, std::span<const sdk::Tensor> rows,
                      bool is_to_experts) const {
  const auto in_elements = [width = permuted.matrix().width](std::span<const int64_t> counts) {
    std::vector<int64_t> elements(counts.begin(), counts.end());
    for (int64_t& count : elements) count *= width;
    return elements;
  };
  const std::vector<int64_t> sent_elements = in_elements(sent_);
  const std::vector<int64_t> received_elements = in_elements(received_);
  std::vector<drawbar_collective> exchanges;
  for (int64_t first = 0; const sdk::Tensor expert_rows : rows) {
    const int64_t index = std::ssize(exchanges) * call_.size();
    const int64_t length = std::reduce(sent_elements.begin() + index, sent_elements.begin() + index + call_.size());
    drawbar_collective& exchange = exchanges.emplace_back(drawbar_describe(
        DRAWBAR_ALL_TO_ALL, tag, drawbar_subrange(permuted.buffer(), first, length), expert_rows.buffer()));
    exchange.send_counts = sent_elements.data() + index;
    exchange.receive_counts = received_elements.data() + index;
    first += length;
    if (is_to_experts) continue;
    std::swap(exchange.send, exchange.receive);
    std::swap(exchange.send_counts, exchange.receive_counts);
  }
  call_.exchange(exchanges);
}

}  // namespace drawbar::moe
