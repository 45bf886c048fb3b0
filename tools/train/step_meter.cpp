#include "train/step_meter.hpp"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <sys/resource.h>

namespace drawbar::train {
namespace {

double peak_megabytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<double>(usage.ru_maxrss) / 1024;
}

}  // namespace

void StepMeter::add_micro_batch(const at::Tensor& loss, const std::vector<Routing>& routing) {
  losses_.push_back(loss.detach());
  if (routing.empty()) return;
  std::vector<at::Tensor> rows(routing.size());
  std::ranges::transform(routing, rows.begin(), [](const Routing& block) {
    return at::cat({at::tensor({block.auxiliary_loss.item<double>(), static_cast<double>(block.dropped)}, at::kDouble),
                    block.counts});
  });
  routing_sums_ = routing_sums_.defined() ? routing_sums_.add(at::stack(rows)) : at::stack(rows);
}

ExpertRecord StepMeter::total_routing(const Engine& engine) const {
  const at::Tensor sums = routing_sums_.clone();
  engine.world().all_reduce(sums, Reduction::sum, "expert metrics");
  ExpertRecord record;
  record.auxiliary_loss =
      sums.select(1, 0).sum().item<double>() / static_cast<double>(engine.accumulation_steps() * engine.world_size());
  record.dropped = sums.select(1, 1).sum().item<int64_t>();
  for (const at::Tensor& counts : sums.slice(1, 2).unbind()) {
    const at::Tensor shares = counts.div(counts.sum());
    record.load.emplace_back(shares.const_data_ptr<double>(), shares.const_data_ptr<double>() + shares.numel());
  }
  return record;
}

StepRecord StepMeter::finish(const Engine& engine, int64_t sequence_length) const {
  const auto own_loss = at::stack(losses_).mean(at::kDouble).item<double>();
  const at::Tensor ranks = engine.world().all_gather(at::tensor({own_loss, peak_megabytes()}, at::kDouble), "metrics");
  return {
      .step = engine.steps(),
      .loss = ranks.select(1, 0).mean().item<double>(),
      .gradient_norm = engine.gradient_norm(),
      .learning_rate = engine.learning_rate(),
      .loss_scale = engine.loss_scale(),
      .was_skipped = engine.was_step_skipped(),
      .sequence_length = sequence_length,
      .milliseconds = std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - began_).count(),
      .peak_megabytes = ranks.select(1, 1).max().item<double>(),
      .experts = routing_sums_.defined() ? std::optional(total_routing(engine)) : std::nullopt,
  };
}

}  // namespace drawbar::train
