
#include "cli/commands.hpp"
#include "drawbar/safetensors.hpp"
#include "drawbar/util/log.hpp"
#include "train/run_record.hpp"

namespace drawbar::cli {
namespace {

namespace fs = std::filesystem;

// config.json records the run's id. The weights file does not, so that equal weights make equal files.
constexpr const char* run_key = "drawbar_run";
constexpr const char* weights_key = "exported_by";

// Only an earlier export of the same run may be replaced.
void refuse_other_files(const fs::path& folder, const std::string& run, const util::Json& tokenizer) {
  const auto refuse_unless = [](const fs::path& file, const auto& is_own) {
    if (fs::exists(fs::symlink_status(file)) && !is_own(file))
      throw InputError(file.string() + ": it exists and is no earlier export of this run; name another folder");
  };
  refuse_unless(folder / "config.json", [&](const fs::path& file) {
    return train::load_model_config(file).json(run_key) == util::Json(run).dump();
  });
  refuse_unless(folder / "model.safetensors", [&](const fs::path& file) {
    return fs::exists(folder / "config.json") && SafetensorsFile(file).metadata().contains(weights_key);
  });
  for (const char* name : text::tokenizer_file_names) {
    refuse_unless(folder / name, [&](const fs::path& /*file*/) {
      return !tokenizer.contains(name) || fs::exists(folder / "config.json");
    });
  }
}

void write_text(const fs::path& path, const std::string& text) {
  util::NewFile file(path);
  file.write(text);
  file.publish();
}

at::Tensor converted(const at::Tensor& values, const std::string& name, at::ScalarType type) {
  at::Tensor result = values.to(type);
  if (result.isinf().equal(values.isinf())) return result;
  throw InputError(util::quote(name) + " has values beyond the range of --dtype; choose bfloat16 or float32");
}

// The user may have edited the config of an earlier export, so only the type in it is changed.
void write_config(const fs::path& file, const util::Json& fresh, const std::string& type) {
  util::Json config = fresh;
  if (fs::exists(file)) {
    if (train::load_model_config(file).get<std::string>("dtype").value_or("float32") == type) return;
    config = util::parse_object(util::read_text(file, "model's config", uint64_t{1} << 20U), file);
  }
  config["dtype"] = type;
  write_text(file, config.dump(2) + "\n");
}

void export_checkpoint(const fs::path& source, const ExportRequest& request) {
  const fs::path& folder = request.folder;
  const std::map<std::string, at::ScalarType> types{
      {"float32", at::kFloat}, {"bfloat16", at::kBFloat16}, {"float16", at::kHalf}};
  const at::ScalarType type = types.at(request.type);
  const CheckpointInfo saved = read_checkpoint_info(source);
  util::Json run = train::run_of(saved);
  util::Json model = run["model"];
  if (model.contains("has_experts"))
    throw InputError(source.string() +
                     ": Hugging Face's GPT-2 has no experts, so this model cannot be exported; go on with --resume");
  const CheckpointWeights stored(source);
  const train::FolderLock lock(folder, "MODEL_DIR");
  refuse_other_files(folder, saved.run, run["tokenizer"]);

  std::vector<SafetensorsWriter::Heading> headings(stored.entries().size());
  std::ranges::transform(stored.entries(), headings.begin(), [&](const auto& tensor) {
    return SafetensorsWriter::Heading{"transformer." + tensor.names[0], type, tensor.shape};
  });
  SafetensorsWriter weights(folder / "model.safetensors", headings, {{"format", "pt"}, {weights_key, "drawbar"}});
  for (const CheckpointWeights::Entry& entry : stored.entries())
    weights.append(converted(stored.read(entry), entry.names[0], type));
  // GPT-2's own special tokens may lie outside this vocabulary.
  model.update({{run_key, saved.run}, {"bos_token_id", nullptr}, {"eos_token_id", nullptr}});
  if (run["special_tokens"].is_object()) model.update(run["special_tokens"]);
  write_config(folder / "config.json", model, request.type);
  // The names are not taken from the manifest, so none can lead outside the folder.
  for (const char* name : text::tokenizer_file_names) {
    if (run["tokenizer"].contains(name) && run["tokenizer"][name].is_string())
      write_text(folder / name, run["tokenizer"][name]);
  }
  for (const char* name : train::companion_file_names) {
    // An existing file is kept, since the user may have edited it after an earlier export.
    if (run["companion_files"].contains(name) && run["companion_files"][name].is_string() &&
        !fs::exists(fs::symlink_status(folder / name)))
      write_text(folder / name, run["companion_files"][name]);
  }
  weights.publish();
  util::print("exported step " + std::to_string(saved.step) + " to " + folder.string());
}

}  // namespace

int export_model(const ExportRequest& request) {
  const fs::path& run = request.run;
  // A run that is still going may remove the checkpoint meanwhile.
  for (int tries_left = 20;; --tries_left) {
    const std::optional<fs::path> source = find_checkpoint(run, {.step = request.step});
    if (!source) throw InputError(run.string() + ": it holds no checkpoint; give the --out of a run");
    try {
      export_checkpoint(*source, request);
      return 0;
    } catch (const InputError&) {
      if (fs::exists(*source)) throw;
      if (tries_left == 0)
        throw Error(run.string() + ": the run removes its checkpoints too soon to read one; raise its --keep");
    }
  }
}

}  // namespace drawbar::cli
