#pragma once

#include <optional>

#include "config/curricula.hpp"
#include "config/findings.hpp"
#include "drawbar/config.hpp"
#include "host/instance.hpp"

namespace drawbar::config {

struct Batch {
  int64_t global = 1;
  int64_t micro = 1;
  int64_t accumulation = 1;
};

struct Monitor {
  std::string block;  // its key
  std::filesystem::path folder;
  std::string origin;
};

// A config with every key checked, every default filled in and every plugin loaded.
struct Settings {
  Batch batch;
  std::optional<std::string> gpu_wish;  // if the run is on GPUs: who asks for that, as a message begins
  double gradient_clipping = 1;         // 0 is off
  bool sums_over_ranks = false;         // instead of averaging
  bool casts_buffers = false;           // floating ones, like frozen parameters
  bool drops_last_batch = false;
  bool has_sparse_gradients = false;
  bool recomputes = false;  // units, unless they say otherwise
  bool prints_breakdown = false;
  int64_t steps_per_print = 0;  // 0 is never
  std::vector<Monitor> monitors;
  std::optional<host::Choice> optimizer;
  std::optional<host::Choice> scheduler;
  std::optional<host::Choice> moe;
  Curricula curricula;
  host::Choice communication;
  host::Choice sharding;
  host::Choice precision;
  std::string json;  // all of the above, as a config
};

// `ranks` are those that share out a batch. Prints notes and warnings, and throws one InputError that lists all
// problems.
Settings resolve(const Config& config, int ranks, bool strict = false);

// The transport that these ranks use for host memory if a config names none.
host::Choice resolve_host_transport();

// The chosen plugins on one line, the precision last.
std::string summarize(const Settings& settings, const std::string& optimizers);

// The optimizer of a parameter group that names its own type, or changes the config's options, or both.
// `params` is a JSON object or empty, and `group` names the group in messages.
host::Choice resolve_group_optimizer(const Config& config, const std::string& type, const std::string& params,
                                     const std::string& group);

// A layer plugin with the options `params`, a JSON object or empty. Where the config has a block for it, that wins.
host::Choice resolve_layer(const Config& config, const std::string& name, const std::string& params);

// Why the experts cannot be shared out over groups of `ep_size` of those ranks, if so. 0 experts are any number.
std::optional<std::string> expert_split_fault(int64_t ep_size, int64_t experts, int ranks);

}  // namespace drawbar::config
