// The sizes and options of a GPT-2 model.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>

#include "drawbar/config.hpp"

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
  int64_t experts = 0;  // the experts in every other block, unless the config says how many

  // Returns the elements of the model's matrices, counting one expert in each block.
  int64_t weight_count() const {
    return (layers * ((4 * width * width) + (2 * width * inner))) + ((vocabulary + context) * width);
  }
};

// These read and write Hugging Face's config.json. They throw InputError for a model that is no GPT-2.
Config load_model_config(const std::filesystem::path& file);
ModelShape read_shape(const Config& config);
nlohmann::json as_hugging_face_config(const ModelShape& shape);

}  // namespace drawbar::train
