// Everything about a run that happens before its ranks start.
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <utility>

#include "drawbar/machine.hpp"
#include "drawbar/resolved_config.hpp"
#include "drawbar/util/log.hpp"
#include "drawbar/world.hpp"
#include "launcher/launcher.hpp"
#include "train/memory.hpp"
#include "train/output_checks.hpp"
#include "train/run_record.hpp"
#include "train/trainer.hpp"

namespace drawbar::train {
namespace {

// Without a config the default is 2 ranks, so that the demo shows distributed training.
int count_ranks(const Request& request) {
  if (!is_launched()) return request.ranks.value_or(request.config ? 1 : 2);
  if (request.ranks.value_or(world_size()) == world_size()) return world_size();
  throw InputError("--ranks is " + std::to_string(*request.ranks) + ", but the launcher has started " +
                   std::to_string(world_size()) + "; leave --ranks out");
}

// Returns the names of the curricula that truncate the samples, and refuses any others.
std::vector<std::string> length_curricula(const Config& config, const Config& resolved) {
  std::vector<std::string> names;
  const auto add = [&](const std::string& name, const std::string& block) {
    if (name.starts_with("seqlen")) return names.push_back(name);
    throw InputError(config.origin(block) + ": `train` cannot apply the curriculum " + util::quote(name) +
                     "; it cuts samples by those whose names start with \"seqlen\", so rename or remove it");
  };
  const std::string block = "data_efficiency.data_sampling.curriculum_learning.curriculum_metrics";
  const util::Json metrics = util::Json::parse(resolved.json(block));
  for (const auto& [name, metric] : metrics.items()) {
    if (!metric.contains("index_to_sample_path")) add(name, block + "." + name);
  }
  if (const auto name = resolved.get<std::string>("curriculum_learning.curriculum_type"))
    add(*name, "curriculum_learning");
  return names;
}

void refuse_oversized(const ModelShape& shape, const std::string& name, int hosts) {
  const int64_t bytes = 4 * shape.weight_count();
  if (bytes / hosts <= sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)) return;
  throw InputError(name + ": the weights alone take " + std::to_string(bytes >> 30) +
                   " GiB, more than this machine has; choose a smaller model");
}

void require_room_for_checkpoint(const std::filesystem::path& out, int64_t needed) {
  std::error_code unknown;
  const std::filesystem::space_info space = std::filesystem::space(out, unknown);
  if (unknown || space.capacity == 0 || std::cmp_greater_equal(space.available, needed)) return;
  throw InputError(out.string() + ": --out has " + std::to_string(space.available >> 20U) +
                   " MiB free, and one checkpoint takes " + std::to_string((needed >> 20) + 1) +
                   " MiB; make room, or name another folder");
}

// Checks the scheduler against the number of parameter groups. If the config defines groups, only the engine knows that
// number.
void check_scheduler_groups(const Config& config, const ResolvedConfig& resolved, bool has_weight_decay) {
  if (config.has("optimizer.groups")) return resolved.dry_run();
  resolved.dry_run(has_weight_decay ? 2 : 1);
}

// Converts epochs to steps, rounding up so that no sample is left out.
int64_t steps_for(double epochs, const Corpus& corpus, int64_t global_batch, bool drops_last) {
  const auto samples = static_cast<int64_t>(corpus.training.size());
  const int64_t used = drops_last ? samples - (samples % global_batch) : samples;
  const double steps = std::ceil(epochs * static_cast<double>(used) / static_cast<double>(global_batch));
  if (steps < 1 || steps > 1e9) throw InputError("--epochs must come to between 1 and 1000000000 steps; change it");
  util::note("--epochs comes to " + std::to_string(static_cast<int64_t>(steps)) + " steps");
  return static_cast<int64_t>(steps);
}

}  // namespace

int run(Request request) {
  const int ranks = count_ranks(request);
  ModelSource source = find_model(request.model, request.context);
  refuse_oversized(source.shape, request.model, is_launched() ? ranks / local_world_size() : 1);
  refuse_outputs_among_texts(request);
  const RunOutput output(request);
  if (output.saved()) source.usual_batch = output.saved()->global_batch_size;
  const int64_t first_step = output.saved() ? output.saved()->step : 0;

  if (!is_launched()) count_gpus_before_fork();
  const bool evaluates = !request.skips_evaluation || request.evaluate_every > 0;
  // The config comes first, since the data may take long to read.
  const ResolvedConfig checked = draft_config(request, ranks, source);
  const Config draft = checked.config();
  refuse_monitors_among_texts(request, draft);
  checked.refuse_python_keys();
  checked.require_device();
  checked.dry_run();
  const int64_t global_batch = draft.get<int64_t>("train_batch_size").value();
  const Corpus corpus = load_corpus(request, source, global_batch, evaluates);
  if (request.epochs)
    request.steps =
        steps_for(*request.epochs, corpus, global_batch, draft.get<bool>("dataloader_drop_last").value_or(false));
  const Config config = complete_config(request, ranks, &source);
  const ResolvedConfig resolved(config, ranks, request.is_strict);
  const bool has_weight_decay = resolved.optimizer_has_option("weight_decay");
  check_scheduler_groups(config, resolved, has_weight_decay);
  const util::Json record = output.record_for(request, source, corpus);
  if (first_step >= request.steps) {
    util::note(output.saved()->folder.string() + " has " + std::to_string(first_step) +
               " steps already; raise --steps to go on");
    return 0;
  }
  if (request.out && rank() == 0) require_room_for_checkpoint(*request.out, checkpoint_bytes(source.shape, resolved));
  if (!source.is_preset && source.weights.empty() && !output.saved())
    util::note(request.model + " has no weights, so training starts from fresh ones");
  const Job job{request,          config,
                corpus,           source,
                has_weight_decay, length_curricula(config, resolved.config()),
                record,           output.saved() ? std::optional(output.saved()->folder) : std::nullopt};
  if (!source.weights.empty()) Gpt(source.shape, config).load(source.weights);
  if (rank() == 0) check_report_files(request, source);
  std::optional<MetricsFile> metrics;
  if (request.metrics && rank() == 0) metrics.emplace(*request.metrics, first_step);

  // A closed pipe on stderr must not kill a run that has checkpoints to save.
  if (request.out) std::signal(SIGPIPE, SIG_IGN);
  const auto train_rank = [&] {
    if (request.out) catch_stop_signals();
    Gpt model(source.shape, config);
    source.weights.empty() ? model.randomize(static_cast<uint64_t>(request.seed)) : model.load(source.weights);
    return train(job, model, metrics ? &*metrics : nullptr);
  };
  return is_launched() ? train_rank() : launcher::conclude(launcher::run_ranks(ranks, train_rank));
}

}  // namespace drawbar::train
