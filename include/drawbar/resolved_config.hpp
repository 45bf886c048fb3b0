// Checking a config before any rank starts, as `drawbar check` does.
#pragma once

#include <cstdint>
#include <vector>

#include "drawbar/config.hpp"

namespace drawbar {

namespace config {
struct Settings;
}

// What one element of a weight matrix costs on a CPU, before sharding.
struct ParameterBytes {
  int64_t weight;
  int64_t compute;  // the model has a copy of the weight if this differs
  int64_t gradient;
};

// What the optimizer needs for one parameter, on all ranks together.
struct StateBytes {
  int64_t sharded = 0;      // with the master
  int64_t replicated = 0;   // on each rank that updates a part of it
  int64_t gathered = 0;     // on one rank, while it updates all of the parameter at once
  int64_t saved = 0;        // in a checkpoint, with the weights
  int64_t offloadable = 0;  // of the first, what can go to NVMe
};

// What a scheduler changes in an optimizer's options.
struct Rates {
  double lr;
  std::vector<double> betas{};
};

// What the program that runs a config brings itself.
struct Program {
  // Python's front applies the keys that concern the program's modules, and steps the config's scheduler.
  bool is_python = false;
  bool has_own_optimizer = false;
  bool has_own_scheduler = false;
};

// A config with every key checked, every default filled in and every plugin loaded.
class ResolvedConfig {
 public:
  // `ranks` share out a batch. Prints notes and warnings, and throws one InputError that lists all problems. When
  // strict, warnings are errors.
  ResolvedConfig(const Config& config, int ranks, bool strict = false, const Program& program = {});

  // Resolves only the keys that say in which dtype and where the weights lie. A model may be built while the others
  // still hold "auto".
  static ResolvedConfig for_weights(const Config& config);

  // The result, which is itself a valid config.
  Config config() const;
  std::string json() const;

  // The chosen plugins, on one line.
  std::string summary() const;

  // False if the config names none, or a class of torch that Python must make.
  bool has_optimizer_plugin() const;
  bool has_scheduler_plugin() const;

  // False also if the config names no optimizer.
  bool optimizer_has_option(std::string_view name) const;

  ParameterBytes parameter_bytes() const;

  // The config must name an optimizer.
  StateBytes state_bytes(const std::string& parameter, const std::vector<int64_t>& shape) const;

  // What the scheduler makes of a group's own rates at a step, which counts from 1.
  Rates rates(int64_t step, const Rates& own, int64_t group = 0, int64_t group_count = 1) const;

  // What "curriculum_learning" says for a step, which counts from 1. It must name a plugin.
  int64_t difficulty(int64_t step) const;

  // Throws InputError if the config has a key that would change the result and that only Python applies.
  void refuse_python_keys() const;

  // Throws InputError if the config asks for a GPU and this machine has none.
  void require_device() const;

  // Makes an instance of each plugin, which throws InputError for options that only the plugin can judge. The scheduler
  // is asked about that many parameter groups.
  void dry_run(int64_t group_count = 0) const;

 private:
  friend class Engine;
  friend detail::Access;

  Config source_;
  std::shared_ptr<const config::Settings> settings_;
};

}  // namespace drawbar
