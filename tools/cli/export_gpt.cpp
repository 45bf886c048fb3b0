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

}  // namespace

void export_trained_gpt(const fs::path& source, const fs::path& folder, at::ScalarType type) {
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
  for (const CheckpointWeights::Entry& entry : stored.entries()) append_converted(weights, stored, entry, type);
  // GPT-2's own special tokens may lie outside this vocabulary.
  model.update({{run_key, saved.run}, {"bos_token_id", nullptr}, {"eos_token_id", nullptr}});
  if (run["special_tokens"].is_object()) model.update(run["special_tokens"]);
  write_config(folder / "config.json", model, std::string(c10::getDtypeNames(type).first));
  // Only known names are written, so none can lead outside the folder.
  for (const char* name : text::tokenizer_file_names) {
    if (run["tokenizer"].contains(name) && run["tokenizer"][name].is_string())
      write_text(folder / name, run["tokenizer"][name]);
  }
  for (const auto& [name, text] : run["companion_files"].items()) {
    // An existing file is kept, since the user may have edited it after an earlier export.
    if (!train::is_companion_file(name) || !text.is_string() || fs::exists(fs::symlink_status(folder / name))) continue;
    fs::create_directories((folder / name).parent_path());
    write_text(folder / name, text);
  }
  weights.publish();
  util::print("exported step " + std::to_string(saved.step) + " to " + folder.string());
}

}  // namespace drawbar::cli
