// GPT-2 with Hugging Face's tensor names and layouts. Shapes in names: B batch, T time, C width, V vocabulary.
#pragma once

#include "drawbar/engine.hpp"
#include "drawbar/nn/fused_operations.hpp"
#include "train/gpt_experts.hpp"

namespace drawbar::train {

class Gpt {
 public:
  // The weights have no values until an engine is made, after `randomize` or `load`.
  Gpt(const ModelShape& shape, const Config& config);
  Gpt(Gpt&&) = delete;

  void randomize(uint64_t seed);

  // Throws InputError if the files' tensors are not this model's. It reads only their headers for now.
  void load(const std::vector<std::filesystem::path>& files);

  // Gives the weights their values, in fp32, for use without an engine.
  void fill_in();

  const ModelShape& shape() const { return shape_; }
  const NamedTensors& tensors() const { return tensors_; }
  int64_t parameter_count() const { return parameter_count_; }  // the total over all ranks

  // `routing` gets an entry for each block of experts.
  at::Tensor loss(const at::Tensor& tokens_bt, const at::Tensor& targets_bt, bool is_training,
                  std::vector<Routing>& routing) const;

  // The keys and values of the tokens so far: for each block, 2 x heads x context x head width.
  struct Cache {
    int64_t length = 0;
    std::vector<at::Tensor> blocks{};
  };

  // Appends the tokens to the cache, and returns the logits of the next token. If the cache is not empty, pass exactly
  // one token.
  at::Tensor next_token_logits(const at::Tensor& tokens_t, Cache& cache) const;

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
    Affine mlp_in{};
    Affine mlp_out{};
    std::optional<Experts> experts{};  // replaces the MLP in a block that has experts
  };

  at::Tensor add_parameter(const std::string& name, at::IntArrayRef sizes);
  Affine add_affine(const std::string& name, at::IntArrayRef weight_sizes);
  void add_block(const std::string& prefix, bool has_experts, const Config& config);

  at::Tensor attend_with_cache(const at::Tensor& qkv_bt3c, size_t layer, Cache& cache) const;
  Unit::Tensors run_block(size_t layer, bool is_training, Cache* cache, const Unit::Tensors& inputs) const;
  at::Tensor hidden_states(const at::Tensor& table, const at::Tensor& tokens_bt, bool is_training,
                           std::vector<Routing>& routing, Cache* cache = nullptr) const;
  at::Tensor run_head(const at::Tensor& x, const std::function<at::Tensor(const at::Tensor& normal)>& head) const;

  ModelShape shape_;
  nn::FusedOperations fused_;
  NamedTensors tensors_;  // its units are the tables, each block, and the head
  at::Tensor token_table_;
  at::Tensor position_table_;
  std::vector<Block> blocks_;
  Affine final_norm_;
  int64_t parameter_count_ = 0;
};

}  // namespace drawbar::train
