#include <ATen/ops/empty.h>

#include "checkpoint/pieces.hpp"
#include "checkpoint/run_folder.hpp"
#include "cli/commands.hpp"
#include "process/files.hpp"
#include "process/log.hpp"
#include "train/run_record.hpp"

namespace drawbar::cli {
namespace {

namespace fs = std::filesystem;

constexpr const char* mark = "exported_by_drawbar";

// An earlier export may be replaced, and nothing else.
void prepare(const fs::path& folder) {
  const fs::path config = folder / "config.json";
  const bool is_export =
      fs::is_regular_file(config) &&
      config::Json::parse(process::read_file(config, "model's config", config::most_config_bytes), nullptr, false)
          .contains(mark);
  for (const fs::path& file : {config, folder / "model.safetensors"}) {
    if (!is_export && fs::exists(fs::symlink_status(file)))
      throw InputError(file.string() + ": it exists and is no earlier export; name another folder");
  }
  if (std::error_code error; !fs::create_directories(folder, error) && error)
    throw InputError(folder.string() + ": cannot make this folder: " + error.message());
}

}  // namespace

int export_model(const fs::path& run, const fs::path& folder, std::optional<int64_t> step) {
  const std::optional<fs::path> source = checkpoint::RunFolder(run).find(step, "");
  if (!source) throw InputError(run.string() + ": it holds no checkpoint; give the --out of a run");
  const checkpoint::Manifest manifest = checkpoint::read_manifest(*source);
  config::Json model = train::run_of(manifest, *source)["model"];
  if (model.contains("has_experts"))
    throw InputError(source->string() +
                     ": Hugging Face's GPT-2 has no experts, so this model cannot be exported; go on with --resume");
  checkpoint::PieceReader reader;
  for (size_t file = 0; file < manifest.files.size(); ++file) {
    checkpoint::verify_file(*source, manifest, file);
    reader.add_pieces(*source / checkpoint::file_name_of(file));
  }
  prepare(folder);

  std::vector<checkpoint::SafetensorsWriter::Heading> headings(manifest.tensors.size());
  std::ranges::transform(manifest.tensors, headings.begin(), [](const auto& tensor) {
    return checkpoint::SafetensorsWriter::Heading{"transformer." + tensor.names[0], at::kFloat, tensor.shape};
  });
  checkpoint::SafetensorsWriter weights(folder / "model.safetensors", headings, {{"format", "pt"}});
  for (const auto& [names, shape] : manifest.tensors) {
    const at::Tensor values = at::empty({c10::multiply_integers(shape)});
    reader.read({names[0], checkpoint::values_slot, std::vector<int64_t>(shape.size()), shape, 0, values});
    weights.append(values);
  }
  // GPT-2's own special tokens may lie outside this vocabulary.
  model.update({{mark, DRAWBAR_VERSION}, {"bos_token_id", nullptr}, {"eos_token_id", nullptr}});
  process::NewFile config(folder / "config.json");
  config.write(model.dump(2) + "\n");
  config.publish();
  weights.publish();
  process::print("exported step " + std::to_string(manifest.steps) + " to " + folder.string());
  return 0;
}

}  // namespace drawbar::cli
