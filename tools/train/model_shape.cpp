#include "train/model_shape.hpp"

#include <boost/algorithm/string/join.hpp>

#include "drawbar/error.hpp"
#include "drawbar/util/files.hpp"
#include "drawbar/util/json.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::train {

namespace {

// Reads keys of a config, and collects the errors so that all are reported at once.
class KeyReader {
 public:
  explicit KeyReader(const Config& config) : config_(&config) {}

  template <class Value>
  std::optional<Value> given(const char* key, const char* range) {
    try {
      return config_->get<Value>(key, range);
    } catch (const InputError& fault) {
      errors_.emplace_back(fault.what());
      return std::nullopt;
    }
  }

  // Reads a size that `transformers` accepts under two names.
  std::optional<int64_t> size(const char* key, const char* alias, const char* range) {
    const auto usual = given<int64_t>(key, range);
    const auto other = given<int64_t>(alias, range);
    if (usual && other && usual != other)
      error(alias, util::quote(alias) + " is another name of " + util::quote(key) + ", and they differ; keep one");
    return usual ? usual : other;
  }

  void error(const char* key, const std::string& message) { errors_.push_back(config_->origin(key) + ": " + message); }

  void throw_errors() const {
    if (!errors_.empty()) throw InputError(boost::join(errors_, "\nerror: "));
  }

 private:
  const Config* config_;
  std::vector<std::string> errors_;
};

}  // namespace

Config load_model_config(const std::filesystem::path& file) {
  return Config::parse(util::read_file(file, "model's config", uint64_t{1} << 20U), file);
}

// A missing size means GPT-2's own, as it does for Hugging Face. A missing dropout means none.
ModelShape read_shape(const Config& config) {
  KeyReader reader(config);
  if (const std::string type = reader.given<std::string>("model_type", nullptr).value_or("gpt2"); type != "gpt2") {
    reader.error("model_type",
                 "the model is a " + util::quote(type) +
                     ", but Drawbar's commands have only GPT-2; use one such as distilgpt2, or train your "
                     "own LibTorch model with the library");
  }
  reader.throw_errors();

  constexpr const char* sizes = "[1, 1048576]";
  ModelShape shape;
  shape.layers = reader.size("n_layer", "num_hidden_layers", "[1, 1024]").value_or(shape.layers);
  shape.heads = reader.size("n_head", "num_attention_heads", sizes).value_or(shape.heads);
  shape.width = reader.size("n_embd", "hidden_size", "[1, 65536]").value_or(shape.width);
  shape.context = reader.size("n_positions", "max_position_embeddings", sizes).value_or(shape.context);
  shape.vocabulary = reader.given<int64_t>("vocab_size", sizes).value_or(shape.vocabulary);
  shape.inner = reader.given<int64_t>("n_inner", sizes).value_or(4 * shape.width);
  shape.norm_epsilon = reader.given<double>("layer_norm_epsilon", "(0, inf)").value_or(shape.norm_epsilon);
  shape.has_exact_gelu =
      reader.given<std::string>("activation_function", "gelu_new|gelu_pytorch_tanh|gelu_fast|gelu") == "gelu";
  shape.embedding_dropout = reader.given<double>("embd_pdrop", "[0, 1)").value_or(0);
  shape.attention_dropout = reader.given<double>("attn_pdrop", "[0, 1)").value_or(0);
  shape.residual_dropout = reader.given<double>("resid_pdrop", "[0, 1)").value_or(0);
  if (shape.width % shape.heads != 0)
    reader.error("n_head", R"("n_head" does not divide "n_embd"; change one of them)");
  for (const auto& [key, usual] : {std::pair{"scale_attn_weights", true},
                                   {"tie_word_embeddings", true},
                                   {"scale_attn_by_inverse_layer_idx", false},
                                   {"add_cross_attention", false}}) {
    if (reader.given<bool>(key, nullptr).value_or(usual) == usual) continue;
    reader.error(key,
                 util::quote(key) + " makes this a variant of GPT-2 that Drawbar does not have; use another model");
  }
  reader.throw_errors();
  return shape;
}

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

}  // namespace drawbar::train
