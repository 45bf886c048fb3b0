// Checking a config before any rank starts, as `drawbar check` does.
#pragma once

#include <cstdint>
#include <vector>

#include "drawbar/config.hpp"

namespace drawbar {

namespace config {
struct Settings;
}

// The bytes that one element of a weight matrix takes on a CPU, before sharding.
struct ParameterBytes {
  int64_t weight;
  int64_t compute;  // if this differs from `weight`, the model holds a second copy of the weight
  int64_t gradient;
};

// The bytes of optimizer state for one parameter, on all ranks together.
struct StateBytes {
  int64_t sharded = 0;      // split over the ranks; includes the master weight
  int64_t replicated = 0;   // held by each rank that updates a part of the parameter
  int64_t gathered = 0;     // held by one rank, while it updates the whole parameter at once
  int64_t saved = 0;        // stored in a checkpoint, including the weights
  int64_t offloadable = 0;  // the part of `sharded` that can go to NVMe
};

// What a scheduler changes in an optimizer's options.
struct Rates {
  double lr;
  std::vector<double> betas{};
};

// The sizes of a config's "sequence_parallel_size", "tensor_parallel" and "expert_parallel". The ranks of a tensor
// group are consecutive, and so are the tensor groups of a sequence group. An expert group is any such number of
// consecutive ranks.
struct MeshShape {
  int sequence = 1;
  int tensor = 1;
  int expert = 1;
};

// Reads those keys alone, without holding them against any ranks.
MeshShape mesh_shape(const Config& config);

// Describes the program that runs a config, which decides some of the keys.
struct Program {
  // The Python package applies the keys that concern the program's modules, and steps the config's scheduler.
  bool is_python = false;
  bool has_own_optimizer = false;
  bool has_own_scheduler = false;
};

// A config with every key checked, every default filled in and every plugin loaded.
class ResolvedConfig {
 public:
  // `ranks` is the world size, divided by that of any ModelParallel. Prints notes and warnings, and throws one
  // InputError that lists all problems. When strict, warnings are errors.
  ResolvedConfig(const Config& config, int ranks, bool strict = false, const Program& program = {});

  // Resolves only the keys that set the weights' dtype and placement, so that a model can be built while other keys
  // still hold "auto".
  static ResolvedConfig for_weights(const Config& config);

  // Returns the resolved config, which is itself a valid config.
  Config config() const;
  std::string json() const;

  // The chosen plugins, on one line.
  std::string summary() const;

  // These are false if the config names no optimizer or scheduler, or a torch class that Python must construct.
  bool has_optimizer_plugin() const;
  bool has_scheduler_plugin() const;

  // True if the config names an optimizer, and that has an option of this name.
  bool optimizer_has_option(std::string_view name) const;

  ParameterBytes parameter_bytes() const;

  // The config must name an optimizer.
  StateBytes state_bytes(const std::string& parameter, const std::vector<int64_t>& shape) const;

  // Returns the scheduler's learning rate and betas at a step, counted from 1, for a group whose base values are `own`.
  Rates rates(int64_t step, const Rates& own, int64_t group = 0, int64_t group_count = 1) const;

  // Returns the difficulty of "curriculum_learning" at a step, counted from 1. Its schedule must be a plugin.
  int64_t difficulty(int64_t step) const;

  // Throws InputError if the config has a key that would change the result and that only Python applies.
  void refuse_python_keys() const;

  // Throws InputError if the config asks for a GPU and this machine has none.
  void require_device() const;

  // Instantiates each plugin, which throws InputError for options that only the plugin can judge. The scheduler is
  // tried on `group_count` parameter groups.
  void dry_run(int64_t group_count = 0) const;

 private:
  friend class Engine;
  friend detail::Access;

  Config source_;
  std::shared_ptr<const config::Settings> settings_;
};

}  // namespace drawbar
