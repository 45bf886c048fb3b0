// The commands other than `train` and `conform`. Each returns the exit status, or throws.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "train/request.hpp"

namespace drawbar::cli {

struct CheckRequest {
  std::optional<std::filesystem::path> config;
  std::vector<std::string> overrides;
  int ranks = 1;
  bool is_strict = false;
  std::optional<std::string> model;
  std::optional<int64_t> context;
};
int check(const CheckRequest& request);

struct AnalyzeRequest : train::DataRequest {
  std::filesystem::path out;
  std::vector<std::string> metrics{"length", "vocab_rarity"};
  int64_t separator = '\n';
};
int analyze(const AnalyzeRequest& request);

int export_model(const std::filesystem::path& run, const std::filesystem::path& folder, std::optional<int64_t> step);

int launch(int ranks, const std::vector<std::string>& command);

int plugins(const std::optional<std::string>& name);

int new_plugin(const std::string& kind, const std::string& name, const std::filesystem::path& folder, bool has_kernel);

}  // namespace drawbar::cli
