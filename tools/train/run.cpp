// Everything about a run that happens before its ranks start.
#include <unistd.h>

#include "drawbar/machine.hpp"
#include "drawbar/resolved_config.hpp"
#include "drawbar/util/log.hpp"
#include "drawbar/world.hpp"
#include "launcher/launcher.hpp"
#include "train/run_record.hpp"
#include "train/trainer.hpp"

namespace drawbar::train {
namespace {

// With no config, the point is to show the engine at work on more than one rank.
int count_ranks(const Request& request) {
  if (!is_launched()) return request.ranks.value_or(request.config ? 1 : 2);
  if (request.ranks.value_or(world_size()) == world_size()) return world_size();
  throw InputError("--ranks is " + std::to_string(*request.ranks) + ", but the launcher has started " +
                   std::to_string(world_size()) + "; leave --ranks out");
}

// The curricula that `train` cuts its samples by.
std::vector<std::string> length_curricula(const Config& config, const Config& resolved) {
  std::vector<std::string> names;
  const auto add = [&](const std::string& name, const std::string& block) {
    if (name.starts_with("seqlen")) return names.push_back(name);
    util::warn(config.origin(block) + ": `train` does nothing with the curriculum " + util::quote(name) +
               "; it cuts samples by those whose names start with \"seqlen\"");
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
  const int64_t block = (4 * shape.width * shape.width) + (2 * shape.width * shape.inner);
  const int64_t bytes = 4 * ((shape.layers * block) + ((shape.vocabulary + shape.context) * shape.width));
  if (bytes / hosts <= sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)) return;
  throw InputError(name + ": the weights alone take " + std::to_string(bytes >> 30) +
                   " GiB, more than this machine has; choose a smaller model");
}

void refuse_output_among_texts(const Request& request, const std::optional<std::filesystem::path>& output,
                               const std::string& flag) {
  const auto resolved = [](const auto& path) {
    return std::filesystem::weakly_canonical(std::filesystem::absolute(path));
  };
  for (const auto& folder : {request.data, request.validation_data}) {
    if (!output || !folder || !std::filesystem::is_directory(*folder)) continue;
    // Hidden files are no part of the text, and ".." leads outside.
    const std::string within = resolved(*output).lexically_relative(resolved(*folder));
    if (within.starts_with('.') && within != ".") continue;
    throw InputError(output->string() + ": " + flag + " would become part of the text in " + folder->string() +
                     "; put it elsewhere");
  }
}

void refuse_to_overwrite_input(const Request& request, const ModelSource& source, const std::filesystem::path& output,
                               const std::string& flag) {
  if (is_checkpoint(output.parent_path()))
    throw InputError(output.string() + ": " + flag + " lies within a checkpoint; name another file");
  std::vector inputs{request.config, request.data, request.validation_data};
  inputs.insert(inputs.end(), source.weights.begin(), source.weights.end());
  const std::filesystem::path model = request.model;
  for (const char* name : {"config.json", "model.safetensors.index.json"}) inputs.emplace_back(model / name);
  for (const char* name : text::tokenizer_file_names) inputs.emplace_back(model / name);
  for (const auto& input : inputs) {
    if (std::error_code absent; input && std::filesystem::equivalent(*input, output, absent))
      throw InputError(output.string() + ": " + flag + " would overwrite an input of this run; name another file");
  }
}

void refuse_monitors_among_texts(const Request& request, const Config& resolved) {
  for (const std::string block : {"tensorboard", "csv_monitor"}) {
    if (!resolved.has(block)) continue;
    const std::filesystem::path folder = resolved.get<std::string>(block + ".output_path").value();
    refuse_output_among_texts(request, folder / resolved.get<std::string>(block + ".job_name").value(),
                              util::quote(block));
  }
}

// It is written when the run ends, which is too late to learn that it cannot be.
void check_trace_file(const Request& request, const ModelSource& source, const std::filesystem::path& file) {
  refuse_to_overwrite_input(request, source, file, "--trace");
  const std::filesystem::path whole = std::filesystem::weakly_canonical(std::filesystem::absolute(file));
  const bool is_taken =
      request.metrics && whole == std::filesystem::weakly_canonical(std::filesystem::absolute(*request.metrics));
  if (is_taken || (std::filesystem::exists(whole) && !std::filesystem::is_regular_file(whole)) ||
      access(whole.parent_path().c_str(), W_OK) != 0)
    throw InputError(file.string() +
                     ": --trace cannot be written there; name a file of its own, in a folder that exists");
}

}  // namespace

int run(const Request& request) {
  const int ranks = count_ranks(request);
  ModelSource source = find_model(request.model, request.context);
  refuse_oversized(source.shape, request.model, is_launched() ? ranks / local_world_size() : 1);
  refuse_output_among_texts(request, request.metrics, "--metrics");
  refuse_output_among_texts(request, request.trace, "--trace");
  refuse_output_among_texts(request, request.out, "--out");
  const RunOutput output(request);
  if (output.saved()) source.usual_batch = output.saved()->global_batch_size;
  const int64_t first_step = output.saved() ? output.saved()->step : 0;

  if (!is_launched()) count_gpus_before_fork();
  const Config config = complete_config(request, ranks, &source);
  const ResolvedConfig resolved(config, ranks, request.is_strict);
  refuse_monitors_among_texts(request, resolved.config());
  resolved.require_device();
  const bool has_weight_decay = resolved.optimizer_has_option("weight_decay");
  resolved.dry_run(has_weight_decay ? 2 : 1);
  const Corpus corpus = load_corpus(request, source, resolved.config().get<int64_t>("train_batch_size").value(),
                                    !request.skips_evaluation || request.evaluate_every > 0);
  const util::Json record = output.record_for(request, source, corpus);
  if (first_step >= request.steps) {
    util::note(output.saved()->folder.string() + " has " + std::to_string(first_step) +
               " steps already; raise --steps to go on");
    return 0;
  }
  const Job job{request,          config,
                corpus,           source,
                has_weight_decay, length_curricula(config, resolved.config()),
                record,           output.saved() ? std::optional(output.saved()->folder) : std::nullopt};
  if (!source.weights.empty()) Gpt(source.shape, config).load(source.weights);
  if (request.trace && rank() == 0) check_trace_file(request, source, *request.trace);
  std::optional<MetricsFile> metrics;
  if (request.metrics && rank() == 0) {
    refuse_to_overwrite_input(request, source, *request.metrics, "--metrics");
    metrics.emplace(*request.metrics, first_step);
  }

  const auto train_rank = [&] {
    if (request.out) catch_stop_signals();
    Gpt model(source.shape, config);
    source.weights.empty() ? model.randomize(static_cast<uint64_t>(request.seed)) : model.load(source.weights);
    return train(job, model, metrics ? &*metrics : nullptr);
  };
  return is_launched() ? train_rank() : launcher::conclude(launcher::run_ranks(ranks, train_rank));
}

}  // namespace drawbar::train
