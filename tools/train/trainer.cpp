#include "train/trainer.hpp"

#include <ATen/Context.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>

#include <cmath>
#include <numeric>

#include "drawbar/util/failure.hpp"
#include "drawbar/util/log.hpp"
#include "drawbar/world.hpp"
#include "train/progress.hpp"
#include "train/read_ahead.hpp"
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

// Truncates each sample to the length that the curricula give.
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

bool is_save_due(const Request& request, int64_t step) {
  return step == request.steps || (request.save_every > 0 && step % request.save_every == 0);
}

void save(const Job& job, Engine& engine, const StepRecord& record, bool is_stopping) {
  // While the loss is not finite, the weights may be ruined, so no earlier checkpoint is removed.
  const int keep = std::isfinite(record.loss) ? job.record["keep"].get<int>() : 0;
  const bool is_last = is_stopping || engine.steps() == job.request.steps;
  const Checkpoint saved =
      engine.save_checkpoint(job.request.out.value(), {.user_json = with_tokenizer(job.record, job.source).dump(),
                                                       .keep = keep,
                                                       .is_numbered = true,
                                                       .is_blocking = is_last});
  if (engine.rank() == 0 && is_last)
    util::print("saved " + saved.folder.string() + (is_stopping ? "; go on with --resume" : ""));
  // All ranks must finish saving, since the launcher ends the others when the first exits.
  if (is_stopping) engine.world().barrier("stop");
}

// Returns the signal that the run is to stop for, or 0.
int save_if_due(const Job& job, Engine& engine, const StepRecord& record) {
  if (!job.request.out) return 0;
  const int signal = engine.steps() == job.request.steps ? 0 : engine.stop_signal();
  if (signal != 0 || is_save_due(job.request, engine.steps())) save(job, engine, record, signal != 0);
  return signal;
}

bool holds_on_any_rank(const Engine& engine, bool holds_here) {
  const at::Tensor holds = at::scalar_tensor(holds_here ? 1 : 0, at::kLong);
  engine.world().all_reduce(holds, Reduction::max, "next batch");
  return holds.item<int64_t>() != 0;
}

// True after a non-finite step that was applied. An overflow that the precision plugin skipped leaves the weights
// intact.
bool has_ruined_weights(const StepRecord& record) {
  return !record.was_skipped && !(std::isfinite(record.loss) && std::isfinite(record.gradient_norm));
}

[[noreturn]] void fail_as_diverged(const Job& job, const Engine& engine) {
  engine.world().barrier("diverged");
  throw Error("the run has diverged: at step " + std::to_string(engine.steps()) +
              " the loss or its gradient is not finite; lower the rate" +
              (job.request.out ? ", and go on from an earlier checkpoint with --resume-from" : ""));
}

at::Tensor loss_of(const Gpt& model, const at::Tensor& samples, bool is_training, std::vector<Routing>& routing) {
  return model.loss(samples.slice(1, 0, -1), samples.slice(1, 1), is_training, routing);
}

// Returns nothing if a stop signal interrupts the evaluation, since a cluster's scheduler will not wait for its end.
std::optional<double> validation_loss(const Job& job, const Gpt& model, Engine& engine, const StepRecord& record) {
  struct Stopped : std::exception {};
  struct Unreadable : std::exception {};
  std::exception_ptr fault;
  const auto read = [&](const std::vector<size_t>& indices) {
    std::vector<at::Tensor> samples;
    try {
      for (const size_t index : indices) samples.push_back(job.corpus.validation.get(index));
    } catch (const InputError&) {
      if (!job.request.out || record.step == job.request.steps) throw;
      fault = std::current_exception();
    }
    if (job.request.out && holds_on_any_rank(engine, fault != nullptr)) throw Unreadable();
    return engine.prepare(at::stack(samples));
  };
  const auto began = std::chrono::steady_clock::now();
  bool is_announced = false;
  const auto measure = [&](const at::Tensor& samples) {
    if (job.request.out && engine.stop_signal() != 0) throw Stopped();
    if (engine.rank() == 0 && std::chrono::steady_clock::now() - began > std::chrono::seconds(2) &&
        !std::exchange(is_announced, true))
      util::print("validating on " + std::to_string(job.corpus.validation.size()) + " samples");
    std::vector<Routing> unused;
    return loss_of(model, samples, false, unused);
  };
  std::vector<size_t> indices(job.corpus.validation.size());
  std::iota(indices.begin(), indices.end(), 0);
  try {
    return engine.evaluate(indices, measure, read);
  } catch (const Stopped&) {
    return std::nullopt;
  } catch (const Unreadable&) {
    save(job, engine, record, true);
    if (fault) std::rethrow_exception(fault);
    throw PeerError("another rank cannot read the validation data");
  }
}

// If the run saves checkpoints, a failure to write metrics is only a warning.
void write_metrics(const Job& job, const StepRecord& record, MetricsFile*& metrics) {
  try {
    if (metrics != nullptr) metrics->write(record);
  } catch (const std::exception& fault) {
    if (!job.request.out) throw;
    util::warn(std::string(fault.what()) + "; the run goes on without them");
    metrics = nullptr;
  }
}

// Evaluates, reports and saves. Returns the signal that the run is to stop for, or 0.
int finish_step(const Job& job, const Gpt& model, Engine& engine, StepRecord record,
                const std::function<void(const StepRecord&)>& report) {
  const bool is_last = record.step == job.request.steps;
  if (has_ruined_weights(record)) {
    report(record);
    fail_as_diverged(job, engine);
  }
  // The final evaluation may be long, and the weights must not be lost if it is cut short.
  const bool saves_first = is_last && !job.request.skips_evaluation;
  if (saves_first) save_if_due(job, engine, record);
  if (is_evaluation_due(job.request, record.step)) record.validation_loss = validation_loss(job, model, engine, record);
  report(record);
  int signal = saves_first ? 0 : save_if_due(job, engine, record);
  if (saves_first && !record.validation_loss) signal = engine.stop_signal();
  if (job.request.trace && (signal != 0 || is_last)) engine.save_trace(*job.request.trace);
  if (is_last && !(std::isfinite(record.loss) && std::isfinite(record.validation_loss.value_or(0))))
    fail_as_diverged(job, engine);
  return signal;
}

// Checks that all ranks have the same job. Under another launcher, each has read its own command line and files.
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

// Prints generated text, less for a large model. All ranks take part, since the model may be sharded.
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
  ReadAhead training(job.corpus.training);
  const LoaderOptions endless{.shuffle = !request.keeps_order,
                              .seed = static_cast<uint64_t>(request.seed),
                              .epochs = 0,
                              .prefetch = request.out ? static_cast<int>(engine.accumulation_steps()) : 0};
  const int64_t samples_in_step = engine.micro_batch_size() * engine.accumulation_steps();
  const int64_t first_step = engine.steps();
  Progress progress(request.steps, engine.global_batch_size());
  const auto report = [&](const StepRecord& record) {
    if (engine.rank() != 0) return;
    write_metrics(job, record, metrics);
    progress.show(record);
  };
  if (request.trace) engine.start_trace();
  StepMeter meter;
  for (const at::Tensor& samples :
       engine.loader(training, endless).post_process(std::bind_front(cut_to_length, job.length_curricula))) {
    std::vector<Routing> routing;
    const at::Tensor loss = loss_of(model, samples, true, routing);
    engine.backward(with_auxiliary_losses(loss, routing));
    meter.add_micro_batch(loss, routing);
    if (!engine.step()) continue;

    const StepRecord record = meter.finish(engine, samples.size(1) - 1);
    const int signal = finish_step(job, model, engine, record, report);
    if (signal != 0) return util::exit_by_signal + signal;
    if (engine.steps() == request.steps) break;
    // Save now if the next step's data is unreadable, since the loader will then throw on the rank that cannot read.
    if (request.out && !is_save_due(request, engine.steps()) &&
        holds_on_any_rank(engine, training.fails_within((engine.steps() - first_step + 1) * samples_in_step)))
      save(job, engine, record, true);
    meter = {};
  }
  engine.use_evaluation_weights(true);
  if (job.corpus.training.source().is_text()) print_sample(job, model);
  return 0;
}

}  // namespace drawbar::train
