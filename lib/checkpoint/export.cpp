// Writes any checkpoint's weights as a folder that transformers or peft can load.
#include <boost/algorithm/string/erase.hpp>
#include <regex>

#include "checkpoint/run_folder.hpp"
#include "drawbar/checkpoint_reader.hpp"
#include "drawbar/error.hpp"
#include "drawbar/safetensors.hpp"
#include "drawbar/util/json.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar {
namespace {

namespace fs = std::filesystem;
using Entry = CheckpointWeights::Entry;

constexpr const char* run_key = "drawbar_run";
constexpr const char* config_name = "config.json";
constexpr const char* adapter_config_name = "adapter_config.json";

// Returns the files that `save_pretrained` writes beside the weights, by their paths within that folder.
std::vector<fs::path> companions_in(const fs::path& folder) {
  static const std::regex known(
      R"((\w+_)?config\.json|(special_tokens_map|added_tokens|chat_template)\.json|(tokenizer|vocab|merges)\.\w+|)"
      R"([-\w.]+\.(jinja|model|spm|tiktoken)|(configuration|modeling|tokenization|\w*processing)_\w+\.py)");
  std::vector<fs::path> files;
  if (!fs::exists(folder / config_name) && !fs::exists(folder / adapter_config_name)) return files;
  for (const fs::path& within : {fs::path(), fs::path("additional_chat_templates")}) {
    if (!fs::is_directory(folder / within)) continue;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder / within)) {
      const fs::path name = entry.path().filename();
      if (within.empty() ? std::regex_match(name.string(), known) : name.extension() == ".jinja")
        files.push_back(within / name);
    }
  }
  return files;
}

// Returns true if the file is an earlier export of this run, and false if there is none.
bool is_earlier_export(const fs::path& file, const std::string& run) {
  if (!fs::exists(fs::symlink_status(file))) return false;
  const SafetensorsFile earlier(file);
  if (earlier.metadata().contains(run_key) && earlier.metadata().at(run_key) == run) return true;
  throw InputError(file.string() + ": it exists and is no earlier export of this run; name another folder");
}

// transformers loads a model in the dtype that its config names.
std::string with_type(const std::string& text, const fs::path& file, at::ScalarType type) {
  auto config = nlohmann::ordered_json::parse(util::decode_text(text, file), nullptr, false);
  if (!config.is_object()) throw InputError(file.string() + ": it is no JSON object; restore it, or remove it");
  config[config.contains("torch_dtype") ? "torch_dtype" : "dtype"] = c10::getDtypeNames(type).first;
  return config.dump(2) + "\n";
}

// Returns the files to write beside the weights. An earlier export's files stay, since the user may have edited them.
std::map<fs::path, std::string> companions_for(const fs::path& folder, const fs::path& source, bool is_again,
                                               at::ScalarType type) {
  constexpr uint64_t most_bytes = uint64_t{256} << 20U;
  std::map<fs::path, std::string> files;
  for (const fs::path& name : companions_in(source)) {
    const bool is_there = fs::exists(fs::symlink_status(folder / name));
    const fs::path file = (is_there && is_again ? folder : source) / name;
    std::string text = util::read_file(file, "model's file", most_bytes);
    if (name == config_name) text = with_type(text, file, type);
    const bool is_same = is_there && util::read_file(folder / name, "model's file", most_bytes) == text;
    if (is_there && !is_again && !is_same)
      throw InputError((folder / name).string() +
                       ": it exists and is no earlier export of this run; name another folder");
    if (!is_same) files[folder / name] = std::move(text);
  }
  return files;
}

// Returns the names that a tensor has in the file. peft's files hold only the adapter, and leave its name out.
std::vector<std::string> exported_names(const Entry& entry, bool is_adapter) {
  std::vector<std::string> names;
  for (std::string name : entry.names) {
    if (is_adapter && name.starts_with("prompt_encoder."))
      throw InputError(
          "only peft can compute a learned prompt; take the adapter_model.safetensors beside the checkpoint");
    if (name.starts_with("<optimizer>.") || (is_adapter && (name + ".").find(".default.") == std::string::npos))
      continue;
    if (is_adapter) {
      boost::erase_first(name, ".modules_to_save");
      boost::erase_last(name, ".default");
    }
    names.push_back(name);
  }
  return names;
}

// Integers and 8-bit floats are kept as they are, since they may be a quantized weight's codes.
at::ScalarType exported_type(const Entry& entry, at::ScalarType type) {
  return at::isFloatingType(entry.type) && c10::elementSize(entry.type) > 1 && !entry.is_packed ? type : entry.type;
}

}  // namespace

void append_converted(SafetensorsWriter& writer, const CheckpointWeights& weights, const Entry& entry,
                      at::ScalarType type) {
  constexpr int64_t part = int64_t{1} << 22;
  const int64_t count = c10::multiply_integers(entry.shape);
  for (int64_t first = 0; first < count; first += part) {
    const at::Tensor stored = weights.read_part(entry, entry.type, first, std::min(part, count - first));
    const at::Tensor converted = stored.to(type);
    if (type != entry.type && !converted.isinf().equal(stored.isinf()))
      throw InputError(util::quote(entry.names[0]) +
                       " has values beyond the range of --dtype; choose bfloat16 or float32");
    writer.append(converted);
  }
}

void export_weights(const CheckpointWeights& weights, const fs::path& folder, at::ScalarType type) {
  const CheckpointInfo& info = weights.info();
  if (is_checkpoint(folder)) throw InputError(folder.string() + ": this is a checkpoint; name another folder");
  const fs::path source = fs::absolute(info.folder / "").parent_path().parent_path();
  const bool is_adapter = fs::exists(source / adapter_config_name);
  const fs::path file = folder / (is_adapter ? "adapter_model.safetensors" : "model.safetensors");
  const auto companions = companions_for(folder, source, is_earlier_export(file, info.run), type);

  std::vector<SafetensorsWriter::Heading> headings;
  std::vector<const Entry*> entries;
  for (const Entry& entry : weights.entries()) {
    for (const std::string& name : exported_names(entry, is_adapter)) {
      headings.push_back({name, exported_type(entry, type), entry.shape});
      entries.push_back(&entry);
    }
  }
  if (entries.empty()) throw InputError(info.folder.string() + ": it has no weights to export");
  fs::create_directories(folder);
  SafetensorsWriter writer(file, headings, {{"format", "pt"}, {run_key, info.run}});
  for (const Entry* entry : entries) append_converted(writer, weights, *entry, exported_type(*entry, type));
  for (const auto& [path, text] : companions) {
    fs::create_directories(path.parent_path());
    util::NewFile companion(path);
    companion.write(text);
    companion.publish();
  }
  writer.publish();
  if (!is_adapter && !weights.left_out().empty())
    util::warn("the checkpoint was saved without frozen parameters, so the export lacks those, such as " +
               util::quote(weights.left_out()[0]));
  if (!is_adapter && !fs::exists(folder / config_name))
    util::note(
        "no config.json lies beside the checkpoint; for transformers, add one with model.config.save_pretrained");
  util::print("exported step " + std::to_string(info.step) + " to " + folder.string());
}

}  // namespace drawbar
