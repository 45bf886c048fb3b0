// Checking a config before any rank starts, as `drawbar check` does.
#pragma once

#include <cstdint>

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
  int64_t optimizer_state;  // with the master
};

// A config with every key checked, every default filled in and every plugin loaded.
class ResolvedConfig {
 public:
  // `ranks` share out a batch. Prints notes and warnings, and throws one InputError that lists all problems. When
  // strict, warnings are errors.
  ResolvedConfig(const Config& config, int ranks, bool strict = false);

  // The result, which is itself a valid config.
  Config config() const;
  std::string json() const;

  // The chosen plugins, on one line.
  std::string summary() const;

  // False also if the config names no optimizer.
  bool optimizer_has_option(std::string_view name) const;

  // The config must name an optimizer.
  ParameterBytes parameter_bytes() const;

  // Throws InputError if the config asks for a GPU and this machine has none.
  void require_device() const;

  // Makes an instance of each plugin, which throws InputError for options that only the plugin can judge. The scheduler
  // is asked about that many parameter groups.
  void dry_run(int64_t group_count = 0) const;

 private:
  std::shared_ptr<const config::Settings> settings_;
};

}  // namespace drawbar
