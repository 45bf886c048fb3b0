// The engine's side of loading and evaluation.
#include <ATen/core/grad_mode.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>

#include <numeric>

#include "data/epoch_order.hpp"
#include "engine/state.hpp"

namespace drawbar {

at::Tensor detail::stack(const std::vector<at::Tensor>& tensors) { return at::stack(tensors); }

std::unique_ptr<detail::SampleOrder> Engine::sample_order(size_t samples, const LoaderOptions& options) {
  std::shared_ptr<int64_t>& position = state_->data_positions[{options.name, samples}];
  if (!position) position = std::make_shared<int64_t>(0);
  return std::make_unique<data::EpochOrder>(samples, state_->settings.batch, state_->settings.drops_last_batch,
                                            data_group().rank(), options, position);
}

double Engine::mean_over(size_t samples, const std::function<at::Tensor(const detail::Indices&)>& measure) {
  if (samples == 0) throw InputError("the dataset to evaluate on is empty, or has no known size");
  const at::NoGradGuard no_gradients;
  const std::shared_ptr<void> evaluation_mode = state_->enter_evaluation();
  const auto micro = static_cast<size_t>(micro_batch_size());
  double sum = 0;
  for (size_t round = 0; round < samples; round += micro * static_cast<size_t>(data_group().size())) {
    const size_t first = std::min(samples, round + (micro * static_cast<size_t>(data_group().rank())));
    const size_t count = std::min(micro, samples - first);
    // A rank with nothing left still runs the model, which may hold collectives of its own.
    detail::Indices indices(std::max<size_t>(count, 1));
    std::iota(indices.begin(), indices.end(), count > 0 ? first : 0);
    const auto mean = measure(indices).item<double>();
    if (count > 0) sum += mean * static_cast<double>(count);
  }
  const at::Tensor total = at::scalar_tensor(sum, at::kDouble);
  data_group().all_reduce(total, Reduction::sum, "evaluation");
  return total.item<double>() / static_cast<double>(samples);
}

}  // namespace drawbar
