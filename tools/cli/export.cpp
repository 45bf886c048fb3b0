
#include "cli/commands.hpp"
#include "drawbar/safetensors.hpp"
#include "drawbar/util/log.hpp"
#include "train/run_record.hpp"

namespace drawbar::cli {
namespace {

namespace fs = std::filesystem;

// The config names the run. The weights do not, so that equal weights make equal files.
constexpr const char* run_key = "drawbar_run";
constexpr const char* weights_key = "exported_by";

// Only an earlier export of the same run may be replaced.
void prepare(const fs::path& folder, const std::string& run, const util::Json& tokenizer) {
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
  if (std::error_code error; !fs::create_directories(folder, error) && error)
    throw InputError(folder.string() + ": cannot make this folder: " + error.message());
}

void write_text(const fs::path& path, const std::string& text) {
  util::NewFile file(path);
  file.write(text);
  file.publish();
}

void export_checkpoint(const fs::path& source, const fs::path& folder) {
  const CheckpointInfo saved = read_checkpoint_info(source);
  util::Json run = train::run_of(saved);
  util::Json model = run["model"];
  if (model.contains("has_experts"))
    throw InputError(source.string() +
                     ": Hugging Face's GPT-2 has no experts, so this model cannot be exported; go on with --resume");
  const CheckpointWeights stored(source);
  prepare(folder, saved.run, run["tokenizer"]);

  std::vector<SafetensorsWriter::Heading> headings(stored.entries().size());
  std::ranges::transform(stored.entries(), headings.begin(), [](const auto& tensor) {
    return SafetensorsWriter::Heading{"transformer." + tensor.names[0], at::kFloat, tensor.shape};
  });
  SafetensorsWriter weights(folder / "model.safetensors", headings, {{"format", "pt"}, {weights_key, "drawbar"}});
  for (const CheckpointWeights::Entry& entry : stored.entries()) weights.append(stored.read(entry));
  if (!fs::exists(folder / "config.json")) {
    // GPT-2's own special tokens may lie outside this vocabulary.
    model.update({{run_key, saved.run}, {"bos_token_id", nullptr}, {"eos_token_id", nullptr}});
    if (run["special_tokens"].is_object()) model.update(run["special_tokens"]);
    write_text(folder / "config.json", model.dump(2) + "\n");
  }
  // The names are not taken from the manifest, so none can lead outside the folder.
  for (const char* name : text::tokenizer_file_names) {
    if (run["tokenizer"].contains(name) && run["tokenizer"][name].is_string())
      write_text(folder / name, run["tokenizer"][name]);
  }
  weights.publish();
  util::print("exported step " + std::to_string(saved.step) + " to " + folder.string());
}

}  // namespace

int export_model(const fs::path& run, const fs::path& folder, std::optional<int64_t> step) {
  // A run that is still going may remove the checkpoint meanwhile.
  for (int tries_left = 20;; --tries_left) {
    const std::optional<fs::path> source = find_checkpoint(run, {.step = step});
    if (!source) throw InputError(run.string() + ": it holds no checkpoint; give the --out of a run");
    try {
      export_checkpoint(*source, folder);
      return 0;
    } catch (const InputError&) {
      if (fs::exists(*source)) throw;
      if (tries_left == 0)
        throw Error(run.string() + ": the run removes its checkpoints too soon to read one; raise its --keep");
    }
  }
}

}  // namespace drawbar::cli
