#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

namespace drawbar::train {

struct ModelShape {
  int64_t layers = 12;
  int64_t heads = 12;
  int64_t width = 768;
  int64_t context = 1024;
  int64_t vocabulary = 50257;
  int64_t inner = 4 * width;
  double norm_epsilon = 1e-5;
  bool has_exact_gelu = false;
  double embedding_dropout = 0;
  double attention_dropout = 0;
  double residual_dropout = 0;
  int64_t experts = 0;  // in every other block, unless the config says how many
};

// As a config.json that find_model and `transformers` read.
nlohmann::json as_hugging_face_config(const ModelShape& shape);

// What --model names: a preset, or a folder in Hugging Face's GPT-2 layout.
struct ModelSource {
  ModelShape shape;
  int64_t usual_batch = 8;
  bool is_preset = false;
  std::optional<std::filesystem::path> weights{};
  int64_t context = 0;  // of the samples
};

// A preset grows to a longer context; a folder's model cannot. Throws InputError.
ModelSource find_model(const std::string& preset_or_folder, std::optional<int64_t> context);

}  // namespace drawbar::train
