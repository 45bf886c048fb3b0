#include "train/model_source.hpp"

#include <regex>
#include <set>

#include "drawbar/util/files.hpp"
#include "drawbar/util/json.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::train {
namespace {

namespace fs = std::filesystem;

const std::map<std::string, ModelSource>& presets() {
  static const std::map<std::string, ModelSource> table{
      {"small", {{.layers = 4, .heads = 4, .width = 128, .context = 64, .vocabulary = 256}, 12, true}},
      {"small-moe",
       {{.layers = 4, .heads = 4, .width = 128, .context = 64, .vocabulary = 256, .experts = 4}, 12, true}},
      {"medium", {{.layers = 6, .heads = 8, .width = 512, .context = 128, .vocabulary = 256}, 8, true}},
      {"gpt2", {{.layers = 12, .heads = 12, .width = 768, .context = 128, .vocabulary = 50257}, 4, true}},
  };
  return table;
}

// A broken link counts as present, so that it is reported instead of ignored.
bool is_there(const fs::path& file) { return fs::exists(fs::symlink_status(file)); }

std::vector<fs::path> files_named_by(const fs::path& index) {
  constexpr uint64_t most_bytes = uint64_t{16} << 20U;
  const std::string text = util::read_text(index, "index of the weights", most_bytes);
  const util::Json places = util::parse_object(text, index.string() + ": it")["weight_map"];
  if (!places.is_object() || places.empty())
    throw InputError(index.string() + R"(: it has no "weight_map"; download or save it again)");
  std::set<fs::path> files;
  for (const util::Json& place : places) {
    const std::string name = place.is_string() ? place : "";
    if (!name.ends_with(".safetensors") || name.find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
      throw InputError(index.string() + ": " + util::show(place) +
                       " is no name of a safetensors file in this folder; download or save it again");
    }
    files.insert(index.parent_path() / name);
  }
  return {files.begin(), files.end()};
}

// Only a folder with no weights at all gets fresh ones.
std::vector<fs::path> find_weights(const fs::path& folder) {
  if (is_there(folder / "model.safetensors")) return {folder / "model.safetensors"};
  if (const fs::path index = folder / "model.safetensors.index.json"; is_there(index)) return files_named_by(index);
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (name.ends_with(".safetensors") && !name.starts_with('.')) {
      throw InputError(entry.path().string() +
                       ": these weights would go unused; name them model.safetensors, or add their "
                       "model.safetensors.index.json");
    }
    if (name.starts_with("pytorch_model") || name.starts_with("tf_model") || name.starts_with("flax_model")) {
      throw InputError(entry.path().string() +
                       ": Drawbar reads only safetensors, and no pickles, which can run code; download "
                       "model.safetensors, or write it with save_pretrained of `transformers`");
    }
  }
  return {};
}

ModelSource preset_or_files(const std::string& preset_or_folder) {
  if (const auto preset = presets().find(preset_or_folder); preset != presets().end()) {
    if (std::error_code absent; !fs::exists(preset_or_folder + "/config.json", absent)) return preset->second;
    throw InputError("--model: " + util::quote(preset_or_folder) +
                     " is both a preset with fresh weights and a folder; write ./" + preset_or_folder +
                     " for the folder, or run from elsewhere for the preset");
  }
  if (std::error_code absent; fs::is_directory(preset_or_folder, absent)) return read_model(preset_or_folder);
  throw InputError("--model: " + util::quote(preset_or_folder) +
                   " is neither a preset nor a folder; give small, small-moe, medium, gpt2, or the folder that you "
                   "have downloaded a model to");
}

}  // namespace

bool is_companion_file(const std::string& name) {
  static const std::regex known(
      R"(generation_config\.json|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja)");
  return std::regex_match(name, known);
}

std::optional<text::Token> ModelSource::end_of_text() const {
  if (const std::optional<text::Token> own = tokenizer->end_of_text()) return own;
  const auto named = special_tokens.find("eos_token_id");
  return named != special_tokens.end() ? std::optional(named->second) : std::nullopt;
}

ModelSource read_model(const fs::path& folder) {
  const Config config = load_model_config(folder / "config.json");
  ModelSource source{.shape = read_shape(config), .weights = find_weights(folder)};
  source.context = source.shape.context;
  source.tokenizer = std::make_shared<text::Tokenizer>(text::read_tokenizer_files(folder), folder);
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    const util::Json id = util::Json::parse(config.json(key));
    // A model with its own vocabulary often still has GPT-2's token ids here, so they are checked.
    if (id.is_number_unsigned() && id < source.shape.vocabulary && source.tokenizer->is_added(id))
      source.special_tokens[key] = id;
  }
  for (const fs::path& within : {fs::path(), fs::path("additional_chat_templates")}) {
    if (!is_there(folder / within)) continue;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder / within)) {
      if (const std::string name = within / entry.path().filename(); is_companion_file(name))
        source.companion_files[name] = util::read_text(entry, "model's file", uint64_t{1} << 20U);
    }
  }
  return source;
}

ModelSource find_model(const std::string& preset_or_folder, std::optional<int64_t> context) {
  ModelSource source = preset_or_files(preset_or_folder);
  source.context = context.value_or(source.shape.context);
  if (source.is_preset) source.shape.context = std::max(source.context, source.shape.context);
  if (source.context <= source.shape.context) return source;
  throw InputError(preset_or_folder + "/config.json: \"n_positions\" is " + std::to_string(source.shape.context) +
                   ", so --context can be that at most");
}

}  // namespace drawbar::train
