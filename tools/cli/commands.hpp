// The commands other than `train` and `conform`. Each returns the exit status, or throws.
#pragma once

#include <c10/core/ScalarType.h>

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

// Which checkpoint of a run a command is about: the latest, unless a step or a tag is given.
struct CheckpointChoice {
  std::filesystem::path run;
  std::optional<int64_t> step;
  std::string tag;
};
int checkpoints(const CheckpointChoice& choice, bool shows_one);

// Also looks into Trainer's and Accelerate's folders checkpoint-N. Throws InputError if there is none.
std::filesystem::path chosen_checkpoint(const CheckpointChoice& choice);

struct ExportRequest : CheckpointChoice {
  std::filesystem::path folder;
  std::string type = "float32";  // or bfloat16, or float16
  std::string format = "safetensors";
};
int export_model(const ExportRequest& request);

// Writes a checkpoint of `drawbar train` in Hugging Face's GPT-2 layout.
void export_trained_gpt(const std::filesystem::path& source, const std::filesystem::path& folder, at::ScalarType type);

// Becomes the Python package's command for checkpoints, since only that can read or write pickles.
[[noreturn]] void go_on_in_python(const std::vector<std::string>& arguments);
bool has_python_package();

int as_deepspeed(std::vector<std::string> words);

struct VerifyRequest {
  int64_t steps = 3;
  std::string json;
};
int verify(const VerifyRequest& request, std::vector<std::string> words);

struct PlanRequest {
  std::string model;
  std::string config;
  std::string memory;  // such as "1.5GB"; if empty, what is free
  std::string dtype;
  std::string nvme_path;
  int ranks = 1;
  int hosts = 1;
  int64_t tokens = 1024;
  int64_t batch = 0;      // 0 leaves it to the config
  int64_t lora_rank = 0;  // 0 trains all weights
  bool is_4_bit = false;
  bool is_on_gpu = false;
};
int plan(const PlanRequest& request);

int plugins(const std::optional<std::string>& type);

// Becomes `python -m drawbar` with these arguments, which can import an optimizer class.
[[noreturn]] void run_again_in_python(const std::vector<std::string>& arguments);

struct NewPluginRequest {
  std::string kind;
  std::string name;
  std::string folder;
  bool is_cuda = false;
  bool is_python = false;
};
int new_plugin(const NewPluginRequest& request);

}  // namespace drawbar::cli
