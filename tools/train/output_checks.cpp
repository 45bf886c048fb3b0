#include "train/output_checks.hpp"

#include <unistd.h>

#include "drawbar/checkpoint_reader.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::train {
namespace {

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
  for (const auto& [name, text] : source.companion_files) inputs.emplace_back(model / name);
  for (const auto& input : inputs) {
    if (std::error_code absent; input && std::filesystem::equivalent(*input, output, absent))
      throw InputError(output.string() + ": " + flag + " would overwrite an input of this run; name another file");
  }
}

// The trace is written when the run ends, which is too late to learn that its file is not writable.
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

void refuse_outputs_among_texts(const Request& request) {
  refuse_output_among_texts(request, request.metrics, "--metrics");
  refuse_output_among_texts(request, request.trace, "--trace");
  refuse_output_among_texts(request, request.out, "--out");
}

void refuse_monitors_among_texts(const Request& request, const Config& resolved) {
  for (const std::string block : {"tensorboard", "csv_monitor"}) {
    if (!resolved.has(block)) continue;
    const std::filesystem::path folder = resolved.get<std::string>(block + ".output_path").value();
    refuse_output_among_texts(request, folder / resolved.get<std::string>(block + ".job_name").value(),
                              util::quote(block));
  }
}

void check_report_files(const Request& request, const ModelSource& source) {
  if (request.trace) check_trace_file(request, source, *request.trace);
  if (request.metrics) refuse_to_overwrite_input(request, source, *request.metrics, "--metrics");
}

}  // namespace drawbar::train
