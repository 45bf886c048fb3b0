#include "train/trainer.hpp"

#include <ATen/Context.h>

#include "drawbar/util/failure.hpp"
#include "drawbar/util/log.hpp"
#include "drawbar/world.hpp"
#include "train/progress.hpp"
#include "train/run_record.hpp"
#include "train/sample.hpp"
#include "train/step_meter.hpp"

namespace drawbar::train {
namespace {

EngineOptions decay_only_matrices(const Job& job, const Gpt& model) {
  if (!job.has_weight_decay) return {};
  ParameterGroup matrices;
  ParameterGroup vectors{.params = R"({"weight_decay": 0})"};
  for (const auto& [name, tensor] : model.tensors().parameters)
    (tensor.dim() >= 2 ? matrices : vectors).parameters.push_back(tensor);
  return {.groups = {matrices, vectors}};
}

// Dropout must differ between ranks. LibTorch's generator uses only the low 32 bits of a seed.
void seed_dropout(int64_t seed, const Engine& engine) {
  constexpr uint64_t odd_stride = 0x9E3779B9;
  for (const at::Device device : {at::Device(at::kCPU), engine.device()}) {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    generator.set_current_seed(static_cast<uint64_t>(seed) + (odd_stride * static_cast<uint64_t>(engine.rank() + 1)));
  }
}

// Keeps the start of each sample.
at::Tensor cut_to_length(const std::vector<std::string>& curricula, at::Tensor samples,
                         const Difficulties& difficulties) {
  for (const std::string& name : curricula) {
    const int64_t length = difficulties.at(name);
    if (length < 1)
      throw InputError("the curriculum " + util::quote(name) + " gives a length of " + std::to_string(length) +
                       "; keep it at 1 or more");
    if (length < samples.size(1)) samples = samples.narrow(1, 0, length + 1);
  }
  return samples;
}

at::Tensor with_auxiliary_losses(at::Tensor loss, const std::vector<Routing>& routing) {
  for (const Routing& block : routing) loss = loss.add(block.auxiliary_loss, block.auxiliary_weight);
  return loss;
}

bool is_evaluation_due(const Request& request, int64_t step) {
  return (step == request.steps && !request.skips_evaluation) ||
         (request.evaluate_every > 0 && step % request.evaluate_every == 0);
}

// Returns the signal that the run is to stop for, or 0.
int save_if_due(const Job& job, Engine& engine) {
  const Request& request = job.request;
  if (!request.out) return 0;
  const bool is_last = engine.steps() == request.steps;
  const int signal = is_last ? 0 : engine.stop_signal();
  if (!is_last && signal == 0 && (request.save_every == 0 || engine.steps() % request.save_every != 0)) return 0;
  const Checkpoint saved = engine.save_checkpoint(
      *request.out, {.user_json = with_tokenizer(job.record, job.source).dump(), .keep = job.record["keep"]});
  if (engine.rank() == 0 && (is_last || signal != 0))
    util::print("saved " + saved.folder.string() + (is_last ? "" : "; go on with --resume"));
  // The first rank to exit ends the others.
  if (signal != 0) engine.world().barrier("stop");
  return signal;
}

// Each rank of another launcher has read its own command line and files.
void refuse_other_jobs(const Job& job, const ProcessGroup& world) {
  util::Json own = job.record;
  own.update({{"--steps", job.request.steps},
              {"--out", job.request.out.has_value()},
              {"--trace", job.request.trace.has_value()},
              {"--save-every", job.request.save_every},
              {"--eval-every", job.request.evaluate_every},
              {"--no-eval", job.request.skips_evaluation},
              {"resumes", job.resumed.has_value()}});
  util::refuse_differences(world, own, "runs");
}

void announce(const Job& job, const Gpt& model, const Engine& engine) {
  util::print("model " + job.request.model + ", " + std::to_string(model.parameter_count()) + " parameters; " +
              std::to_string(job.corpus.training.size()) + " samples of " + std::to_string(job.source.context) + " " +
              job.corpus.training.source().kind() + "; batch " + std::to_string(engine.global_batch_size()) + " on " +
              std::to_string(engine.world_size()) + (engine.world_size() == 1 ? " rank" : " ranks"));
}

void start_or_resume(const Job& job, const Gpt& model, Engine& engine) {
  refuse_other_jobs(job, engine.world());
  if (engine.rank() == 0) announce(job, model, engine);
  seed_dropout(job.request.seed, engine);
  if (!job.resumed) return;
  engine.load_checkpoint(*job.resumed);
  if (engine.rank() == 0) util::print("resumed from " + job.resumed->string());
}

// Each new token reruns the model, so a large one gets a shorter sample. The model may need all ranks.
void print_sample(const Job& job, const Gpt& model) {
  const int64_t length = std::clamp<int64_t>(400'000'000 / model.parameter_count(), 16, 160);
  const std::vector<int64_t> prompt{job.corpus.training.tokens_of(0)[0]};
  const std::string text = sample_text(model, job.source, prompt, {.tokens = length, .seed = job.request.seed});
  if (rank() == 0) util::print("sample:\n" + text);
}

}  // namespace

int train(const Job& job, const Gpt& model, MetricsFile* metrics) {
  const Request& request = job.request;
  Engine engine(model.tensors(), job.config, decay_only_matrices(job, model));
  start_or_resume(job, model, engine);
  const bool is_rank_zero = engine.rank() == 0;

  const auto loss_of = [&](const at::Tensor& samples, bool is_training, std::vector<Routing>& routing) {
    return model.loss(samples.slice(1, 0, -1), samples.slice(1, 1), is_training, routing);
  };
  const auto validation_loss_of = [&](const at::Tensor& samples) {
    std::vector<Routing> unused;
    return loss_of(samples, false, unused);
  };
  const LoaderOptions endless{
      .shuffle = !request.keeps_order, .seed = static_cast<uint64_t>(request.seed), .epochs = 0, .prefetch = 0};
  Progress progress(request.steps, engine.global_batch_size());
  if (request.trace) engine.start_trace();
  StepMeter meter;
  for (const at::Tensor& samples :
       engine.loader(job.corpus.training, endless).post_process(std::bind_front(cut_to_length, job.length_curricula))) {
    std::vector<Routing> routing;
    const at::Tensor loss = loss_of(samples, true, routing);
    engine.backward(with_auxiliary_losses(loss, routing));
    meter.add_micro_batch(loss, routing);
    if (!engine.step()) continue;

    StepRecord record = meter.finish(engine, samples.size(1) - 1);
    // The final evaluation may be long, and the weights must not be lost if it is cut short.
    const bool saves_first = record.step == request.steps && !request.skips_evaluation;
    if (saves_first) save_if_due(job, engine);
    if (is_evaluation_due(request, record.step))
      record.validation_loss = engine.evaluate(job.corpus.validation, validation_loss_of);
    if (is_rank_zero && metrics != nullptr) metrics->write(record);
    if (is_rank_zero) progress.show(record);
    const int signal = saves_first ? 0 : save_if_due(job, engine);
    if (request.trace && (signal != 0 || record.step == request.steps)) engine.save_trace(*request.trace);
    if (signal != 0) return util::exit_by_signal + signal;
    if (record.step == request.steps) break;
    meter = {};
  }
  if (job.corpus.training.source().is_text()) print_sample(job, model);
  return 0;
}

}  // namespace drawbar::train
