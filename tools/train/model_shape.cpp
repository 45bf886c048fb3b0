#include "train/model_shape.hpp"

#include "config/hjson.hpp"
#include "config/reader.hpp"
#include "drawbar/error.hpp"
#include "process/log.hpp"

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

// A missing size means GPT-2's own, as it does for Hugging Face. A missing dropout means none.
ModelShape read_shape(const fs::path& file) {
  const config::Document document = config::load_hjson(file, "model's config");
  config::Reader reader(document);
  reader.text("model_type", "gpt2");
  reader.findings().report();

  constexpr const char* sizes = "[1, 1048576]";
  ModelShape shape;
  shape.layers = reader.integer("n_layer", "[1, 1024]").value_or(shape.layers);
  shape.heads = reader.integer("n_head", sizes).value_or(shape.heads);
  shape.width = reader.integer("n_embd", "[1, 65536]").value_or(shape.width);
  shape.context = reader.integer("n_positions", sizes).value_or(shape.context);
  shape.vocabulary = reader.integer("vocab_size", sizes).value_or(shape.vocabulary);
  shape.inner = reader.integer("n_inner", sizes).value_or(4 * shape.width);
  shape.norm_epsilon = reader.number("layer_norm_epsilon", "(0, inf)").value_or(shape.norm_epsilon);
  shape.has_exact_gelu = reader.text("activation_function", "gelu_new|gelu_pytorch_tanh|gelu_fast|gelu") == "gelu";
  shape.embedding_dropout = reader.number("embd_pdrop", "[0, 1)").value_or(0);
  shape.attention_dropout = reader.number("attn_pdrop", "[0, 1)").value_or(0);
  shape.residual_dropout = reader.number("resid_pdrop", "[0, 1)").value_or(0);
  if (shape.width % shape.heads != 0)
    reader.error("n_head", R"("n_head" does not divide "n_embd"; change one of them)");
  for (const auto& [key, usual] : {std::pair{"scale_attn_weights", true},
                                   {"tie_word_embeddings", true},
                                   {"scale_attn_by_inverse_layer_idx", false},
                                   {"add_cross_attention", false}}) {
    if (reader.flag(key).value_or(usual) == usual) continue;
    reader.error(key,
                 process::quote(key) + " makes this a variant of GPT-2 that Drawbar does not have; remove the key");
  }
  reader.findings().report();
  return shape;
}

void refuse_unread_files(const fs::path& folder, bool has_weights) {
  for (const char* name : {"tokenizer.json", "vocab.json", "merges.txt"}) {
    if (!fs::exists(folder / name)) continue;
    throw InputError((folder / name).string() + ": Drawbar reads no tokenizer; to train this model on bytes, copy " +
                     "config.json and model.safetensors to a folder of their own");
  }
  for (const char* name : {"model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"}) {
    if (has_weights || !fs::exists(folder / name)) continue;
    throw InputError((folder / name).string() +
                     ": Drawbar does not read these weights; save them as one model.safetensors");
  }
}

ModelSource preset_or_files(const std::string& preset_or_folder) {
  if (const auto preset = presets().find(preset_or_folder); preset != presets().end()) return preset->second;
  const fs::path folder = preset_or_folder;
  if (std::error_code absent; !fs::is_directory(folder, absent)) {
    throw InputError(
        "--model: " + process::quote(preset_or_folder) +
        " is neither a preset nor a folder; give small, small-moe, medium, gpt2, or a folder with a config.json");
  }
  ModelSource source{.shape = read_shape(folder / "config.json")};
  if (fs::exists(fs::symlink_status(folder / "model.safetensors"))) source.weights = folder / "model.safetensors";
  refuse_unread_files(folder, source.weights.has_value());
  return source;
}

}  // namespace

nlohmann::json as_hugging_face_config(const ModelShape& shape) {
  nlohmann::json config{{"model_type", "gpt2"},
                        {"architectures", {"GPT2LMHeadModel"}},
                        {"n_layer", shape.layers},
                        {"n_head", shape.heads},
                        {"n_embd", shape.width},
                        {"n_positions", shape.context},
                        {"vocab_size", shape.vocabulary},
                        {"n_inner", shape.inner},
                        {"layer_norm_epsilon", shape.norm_epsilon},
                        {"activation_function", shape.has_exact_gelu ? "gelu" : "gelu_new"},
                        {"embd_pdrop", shape.embedding_dropout},
                        {"attn_pdrop", shape.attention_dropout},
                        {"resid_pdrop", shape.residual_dropout}};
  if (shape.experts > 0) config["has_experts"] = true;
  return config;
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
