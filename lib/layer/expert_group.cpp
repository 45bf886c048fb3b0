// To the plugin `moe`, all the experts of one rank count as one. The choice among them travels with each token.
#include <ATen/ops/cat.h>
#include <ATen/ops/ones.h>

#include <numeric>

#include "drawbar/axis.hpp"
#include "drawbar/world.hpp"

namespace drawbar {
namespace {

Layer layer_for(Config config, int size) {
  // The config's own "moe" block is for Drawbar's layer, which has a gate.
  return {config.set("moe", R"({"num_experts": )" + std::to_string(size) + "}"), "moe"};
}

}  // namespace

ExpertGroup::ExpertGroup(const Config& config, int size) : size_(size), layer_(layer_for(config, size)) {
  std::vector<int> members(static_cast<size_t>(size));
  std::iota(members.begin(), members.end(), rank() / size * size);
  layer_.spread_over(members);
}

at::Tensor ExpertGroup::run(const at::Tensor& tokens, const at::Tensor& experts, const at::Tensor& weights,
                            int64_t experts_a_rank, const LocalExperts& local) const {
  const at::Tensor ranks = experts.div(experts_a_rank, "floor").to(at::kCPU, at::kLong);
  const at::Tensor is_wanted = ranks.new_zeros({ranks.size(0), size_}).scatter_(1, ranks, 1);
  const at::Tensor plan = layer_.apply("follow", {is_wanted})[0];
  const at::Tensor rows = layer_.apply("dispatch", {plan, tokens})[0];
  // An expert's number is exact in fp32.
  const at::Tensor sent = at::cat({weights.to(at::kFloat), experts.to(at::kFloat)}, 1);
  const std::vector<at::Tensor> choices = layer_.apply("dispatch", {plan, sent})[0].chunk(2, 1);

  const at::Tensor own = choices[1].detach().to(at::kLong).flatten().sub(rank() % size_ * experts_a_rank);
  const at::Tensor pairs = own.ge(0).logical_and(own.lt(experts_a_rank)).nonzero().squeeze(1);
  const at::Tensor sources = pairs.div(experts.size(1), "floor");
  std::array inputs{rows.index_select(0, sources), own.index_select(0, pairs).unsqueeze(1),
                    choices[0].flatten().index_select(0, pairs).unsqueeze(1).to(weights.scalar_type())};
  // A rank without tokens runs one of zeros, so that its backward comes to the exchanges too.
  if (pairs.numel() == 0) {
    for (at::Tensor& input : inputs) input = at::cat({input, input.new_zeros({1, input.size(1)})});
  }
  const at::Tensor results = local(inputs[0], inputs[1], inputs[2]).narrow(0, 0, pairs.numel());
  const at::Tensor sums = results.new_zeros({rows.size(0), results.size(1)}, at::kFloat)
                              .index_add(0, sources, results.to(at::kFloat))
                              .to(results.scalar_type());
  return layer_.apply("combine", {plan, at::ones({is_wanted.sum().item<int64_t>()}, at::kFloat), sums})[0];
}

}  // namespace drawbar
