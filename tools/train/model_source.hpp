// Finds the model that --model names: its shape, weights and tokenizer.
#pragma once

#include <memory>

#include "text/tokenizer.hpp"
#include "train/model_shape.hpp"

namespace drawbar::train {

// True for the files that do not change training, and that an export carries over: the chat templates and the
// generation config. The name is a path within the model's folder.
bool is_companion_file(const std::string& name);

// What --model names: a preset, or a folder in Hugging Face's GPT-2 layout.
struct ModelSource {
  ModelShape shape;
  int64_t usual_batch = 8;
  bool is_preset = false;
  std::vector<std::filesystem::path> weights{};
  std::shared_ptr<const text::Tokenizer> tokenizer = std::make_shared<text::Tokenizer>();
  std::map<std::string, text::Token> special_tokens{};   // keyed as in config.json
  std::map<std::string, std::string> companion_files{};  // maps each file's name to its text
  int64_t context = 0;                                   // the tokens in a sample

  std::optional<text::Token> end_of_text() const;

  // Returns the token that ends a document: the end-of-text token, or else a line feed.
  text::Token separator() const { return end_of_text().value_or(tokenizer->encode("\n").back()); }
};

// A preset grows to a longer context; a folder's model cannot. Both throw InputError.
ModelSource find_model(const std::string& preset_or_folder, std::optional<int64_t> context);
ModelSource read_model(const std::filesystem::path& folder);

}  // namespace drawbar::train
