// The engine's side of loading and evaluation.
#include <ATen/core/grad_mode.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>
#include <c10/util/ScopeExit.h>

#include <numeric>

#include "engine/state.hpp"
#include "process/log.hpp"

namespace drawbar {

at::Tensor detail::stack(const std::vector<at::Tensor>& tensors) { return at::stack(tensors); }

const std::shared_ptr<data::Position>& Engine::State::position_in(const std::string& name, size_t samples) {
  return data_positions.try_emplace({name, samples}, std::make_shared<data::Position>()).first->second;
}

std::unique_ptr<detail::SampleOrder> Engine::sample_order(size_t samples, const LoaderOptions& options) {
  const auto resumed = state_->resumed_sizes.extract(options.name);
  if (resumed && !state_->data_positions.contains({options.name, samples})) {
    process::warn("the checkpoint's dataset had " + std::to_string(resumed.mapped()) + " samples and this one has " +
                  std::to_string(samples) + ", so it is read from its start");
  }
  const data::Stream::Source source{samples, data_group().rank(), state_->position_in(options.name, samples),
                                    state_->schedules, state_->steps};
  return std::make_unique<data::Stream>(source, state_->settings, options);
}

std::optional<int64_t> Engine::sequence_length() const {
  const Difficulties difficulties = state_->schedules->at_step(steps() + 1);
  const auto length = difficulties.find("seqlen");
  return length != difficulties.end() && !state_->is_evaluating ? std::optional(length->second) : std::nullopt;
}

double Engine::mean_over(size_t samples, const std::function<at::Tensor(const detail::Indices&)>& measure) {
  if (samples == 0) throw InputError("the dataset to evaluate on is empty, or has no known size");
  const at::NoGradGuard no_gradients;
  const std::shared_ptr<void> evaluation_mode = state_->enter_evaluation();
  const auto end_evaluation =
      c10::make_scope_exit([&, was = std::exchange(state_->is_evaluating, true)] { state_->is_evaluating = was; });
  state_->end_phase(State::program_phase);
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
  state_->end_phase("evaluation");
  return total.item<double>() / static_cast<double>(samples);
}

}  // namespace drawbar
