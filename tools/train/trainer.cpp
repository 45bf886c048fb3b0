#include "train/trainer.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/tensor.h>
#include <sys/resource.h>

#include <chrono>

#include "process/log.hpp"
#include "train/progress.hpp"
#include "train/sample.hpp"

namespace drawbar::train {
namespace {

using Clock = std::chrono::steady_clock;

EngineOptions decay_only_matrices(const Job& job, const Gpt& model) {
  if (!job.has_weight_decay) return {};
  ParameterGroup matrices;
  ParameterGroup vectors{.params = R"({"weight_decay": 0})"};
  for (const auto& [name, tensor] : model.tensors().parameters)
    (tensor.dim() >= 2 ? matrices : vectors).parameters.push_back(tensor);
  return {.groups = {matrices, vectors}};
}

// Dropout must differ between ranks. LibTorch's generator uses only the low 32 bits of a seed.
void seed_dropout(int64_t seed, int rank) {
  constexpr uint64_t odd_stride = 0x9E3779B9;
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  generator.set_current_seed(static_cast<uint64_t>(seed) + (odd_stride * static_cast<uint64_t>(rank + 1)));
}

double peak_megabytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<double>(usage.ru_maxrss) / 1024;
}

StepRecord record_step(const Engine& engine, double own_loss, int64_t context, Clock::time_point began) {
  const at::Tensor ranks = engine.world().all_gather(at::tensor({own_loss, peak_megabytes()}, at::kDouble), "metrics");
  return {
      .step = engine.steps(),
      .loss = ranks.select(1, 0).mean().item<double>(),
      .gradient_norm = engine.gradient_norm(),
      .learning_rate = engine.learning_rate(),
      .loss_scale = engine.loss_scale(),
      .was_skipped = engine.was_step_skipped(),
      .sequence_length = context,
      .milliseconds = std::chrono::duration<double, std::milli>(Clock::now() - began).count(),
      .peak_megabytes = ranks.select(1, 1).max().item<double>(),
  };
}

bool is_evaluation_due(const Request& request, int64_t step) {
  return (step == request.steps && !request.skips_evaluation) ||
         (request.evaluate_every > 0 && step % request.evaluate_every == 0);
}

void announce(const Job& job, const Gpt& model, const Engine& engine) {
  process::print("model " + job.request.model + ", " + std::to_string(model.parameter_count()) + " parameters; " +
                 std::to_string(job.corpus.training.size()) + " samples of " + std::to_string(job.context) +
                 " tokens; batch " + std::to_string(engine.global_batch_size()) + " on " +
                 std::to_string(engine.world_size()) + (engine.world_size() == 1 ? " rank" : " ranks"));
}

// Each new token reruns the model, so a large one gets a shorter sample.
void print_sample(const Job& job, const Gpt& model) {
  const int64_t length = std::clamp<int64_t>(400'000'000 / model.parameter_count(), 16, 160);
  const auto prompt = job.corpus.training.tokens().first(1);
  process::print("sample:\n" +
                 sample_text(model, prompt, length, job.context, static_cast<uint64_t>(job.request.seed)));
}

}  // namespace

void train(const Job& job, const Gpt& model, MetricsFile* metrics) {
  const Request& request = job.request;
  Engine engine(model.tensors(), job.config, decay_only_matrices(job, model));
  const bool is_speaker = engine.rank() == 0;
  if (is_speaker) announce(job, model, engine);
  seed_dropout(request.seed, engine.rank());

  const auto loss_of = [&](const at::Tensor& samples) {
    return model.loss(samples.slice(1, 0, -1), samples.slice(1, 1));
  };
  const LoaderOptions endless{
      .shuffle = !request.keeps_order, .seed = static_cast<uint64_t>(request.seed), .epochs = 0, .prefetch = 0};
  Progress progress(request.steps, engine.global_batch_size());
  double loss_sum = 0;
  auto began = Clock::now();
  for (const at::Tensor& samples : engine.loader(job.corpus.training, endless)) {
    const at::Tensor loss = loss_of(samples);
    engine.backward(loss);
    loss_sum += loss.item<double>();
    if (!engine.step()) continue;

    const double own_loss = std::exchange(loss_sum, 0) / static_cast<double>(engine.accumulation_steps());
    StepRecord record = record_step(engine, own_loss, job.context, began);
    if (is_evaluation_due(request, record.step))
      record.validation_loss = engine.evaluate(job.corpus.validation, loss_of);
    if (is_speaker && metrics != nullptr) metrics->write(record);
    if (is_speaker) progress.show(record);
    if (record.step == request.steps) break;
    began = Clock::now();
  }
  if (is_speaker) print_sample(job, model);
}

}  // namespace drawbar::train
