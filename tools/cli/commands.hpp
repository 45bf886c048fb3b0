// The commands other than `train` and `conform`. Each returns the exit status, or throws.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "train/request.hpp"

namespace drawbar::cli {

struct CheckRequest : train::ConfigRequest {
  int ranks = 1;
  std::optional<std::string> model;
  std::optional<int64_t> context;
};
int check(const CheckRequest& request);

struct AnalyzeRequest : train::DataRequest {
  std::filesystem::path out;
  std::vector<std::string> metrics{"length", "vocab_rarity"};
  std::optional<int64_t> separator;
};
int analyze(const AnalyzeRequest& request);

struct TokenizeRequest : train::DataRequest {
  std::filesystem::path out;
};
int tokenize(const TokenizeRequest& request);

struct SampleRequest : train::Sampling {
  std::filesystem::path model;
  std::string prompt;
};
int sample(const SampleRequest& request);

int schema(bool is_markdown);

int checkpoints(const std::filesystem::path& run);

struct ExportRequest {
  std::filesystem::path run;
  std::filesystem::path folder;
  std::optional<int64_t> step;
  std::string type = "float32";  // or bfloat16, or float16
};
int export_model(const ExportRequest& request);

int as_deepspeed(std::vector<std::string> words);

int plugins(const std::optional<std::string>& name);

int new_plugin(const std::string& kind, const std::string& name, const std::filesystem::path& folder, bool has_kernel);

}  // namespace drawbar::cli
