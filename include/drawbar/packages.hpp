// The plugins and optimizers that pip has installed. Only Python can find them, so the package `drawbar` reports them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace drawbar {

// An argument of an optimizer class, in the terms of a plugin's option table.
struct ClassOption {
  std::string name;
  std::string type;  // "number", "integer", "bool", "text", "pair" or "numbers"
  std::optional<std::string> default_json;
  std::optional<std::string> range;
  std::string help;
};

// A subclass of torch.optim.Optimizer, as its signature and docstring describe it.
struct OptimizerClass {
  std::string name;
  std::string version;
  std::string summary;
  std::vector<ClassOption> options;
};

struct TrialTensor {
  std::string name;
  std::vector<int64_t> shape;
  std::span<float> weight;
  std::span<const float> gradient;  // empty if the tensor has none
};

// An instance of an optimizer class that `drawbar conform` feeds with gradients.
struct ClassTrial {
  // Updates with the tensors' gradients and the options `params`, a JSON object, and writes the new weights.
  std::function<void(const std::vector<TrialTensor>& tensors, const std::string& params)> step;
  // These work only in an engine.
  std::function<void(const std::filesystem::path& folder)> save;
  std::function<void(const std::filesystem::path& folder)> load;
  bool couples_tensors = true;
};

struct TrialEngine {
  std::string config;
  std::filesystem::path meeting;  // a new file, through which the ranks find each other
};

// A class is named by a reference such as "module:Class". Both functions import that module, and are empty in a process
// without Python. They throw InputError if there is no such class, or if it refuses its options.
struct Packages {
  std::vector<std::filesystem::path> plugin_folders;
  std::map<std::string, std::string> optimizer_classes;  // the reference for each name in a config
  std::function<OptimizerClass(const std::string& reference)> describe_class;

  // The class runs in that engine, which all ranks make, or else by itself.
  std::function<ClassTrial(const std::string& reference, const std::vector<TrialTensor>& tensors,
                           const std::string& params, const std::optional<TrialEngine>& engine)>
      start_trial;
};

void set_packages(Packages packages);
Packages packages();

}  // namespace drawbar
