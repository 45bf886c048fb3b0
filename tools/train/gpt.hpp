// GPT-2 with Hugging Face's tensor names and layouts. Shapes in names: B batch, T time, C width, V vocabulary.
#pragma once

#include "drawbar/engine.hpp"
#include "train/model_shape.hpp"

namespace drawbar::train {

class Gpt {
 public:
  // The weights are allocated but undefined until `randomize` or `load`.
  explicit Gpt(const ModelShape& shape);

  void randomize(uint64_t seed);

  // Both throw InputError if the file's tensors are not this model's. The check reads only the header.
  void check_file(const std::filesystem::path& safetensors) const;
  void load(const std::filesystem::path& safetensors);

  const ModelShape& shape() const { return shape_; }
  const NamedTensors& tensors() const { return tensors_; }
  int64_t parameter_count() const;

  // Dropout is active only while gradients are.
  at::Tensor loss(const at::Tensor& tokens_bt, const at::Tensor& targets_bt) const;
  at::Tensor next_token_logits(const at::Tensor& tokens_t) const;

 private:
  struct Affine {
    at::Tensor weight;
    at::Tensor bias;
  };
  struct Block {
    Affine attention_norm;
    Affine attention_in;
    Affine attention_out;
    Affine mlp_norm;
    Affine mlp_in;
    Affine mlp_out;
  };

  at::Tensor add_parameter(const std::string& name, at::IntArrayRef sizes);
  Affine add_affine(const std::string& name, at::IntArrayRef weight_sizes);

  at::Tensor normalize(const Affine& norm, const at::Tensor& x_nc) const;
  at::Tensor attend(const at::Tensor& qkv_bt3c) const;
  at::Tensor hidden_states(const at::Tensor& tokens_bt) const;

  ModelShape shape_;
  NamedTensors tensors_;
  at::Tensor token_table_;
  at::Tensor position_table_;
  std::vector<Block> blocks_;
  Affine final_norm_;
};

}  // namespace drawbar::train
