// Resolves a DeepSpeed config: checks every key, fills in the defaults and loads the plugins.
#pragma once

#include <optional>

#include "config/curricula.hpp"
#include "config/diagnostics.hpp"
#include "config/named_groups.hpp"
#include "config/nvme_keys.hpp"
#include "drawbar/resolved_config.hpp"
#include "engine/step_settings.hpp"

namespace drawbar::config {

using engine::Batch;

struct Monitor {
  std::string block;  // the config key, such as "tensorboard"
  std::filesystem::path folder;
  std::string origin;
};

struct Saving {
  bool is_node_local = false;     // the hosts need not share the checkpoints' folder
  bool is_decoupled = false;      // files are written while the training goes on
  double timeout_seconds = 1800;  // how long a decoupled save waits for other ranks' files
};

// A config with every key checked, every default filled in and every plugin loaded.
struct Settings : engine::StepSettings {
  int ranks = 1;  // the world size, divided by that of any ModelParallel
  MeshShape mesh;
  // Set if the run is on GPUs. It says where the config asks for them, as the start of an error message.
  std::optional<std::string> gpu_request;
  bool has_chosen_gpu = false;  // Python has made this rank's GPU the current one
  bool drops_last_batch = false;
  bool prints_breakdown = false;
  int64_t steps_per_print = 0;  // 0 means never
  std::vector<Monitor> monitors;
  std::optional<std::string> wandb_origin;  // set if that block is enabled
  std::vector<std::string> python_keys;     // a message for each Python-only key that would change the result
  std::optional<host::Choice> optimizer;
  std::optional<host::Choice> schedule;  // the config's scheduler, set even if Python steps it instead of the engine
  std::vector<std::pair<NamedGroup, host::Choice>> named_groups;
  std::optional<host::Choice> moe;
  std::optional<NvmePath> optimizer_nvme;
  std::optional<NvmePath> weight_nvme;
  Saving saving;
  Curricula curricula;
  host::Choice communication;
  host::Choice precision;
  std::string json;  // all of the above, as a config
};

// `ranks` is as in Settings. Prints notes and warnings, and throws one InputError that lists all
// problems.
Settings resolve(const Config& config, int ranks, bool strict = false, const Program& program = {});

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

// Returns why the experts cannot be split over groups of `ep_size` of those ranks, or nothing if they can. If `experts`
// is 0, only the ranks are checked.
std::optional<std::string> expert_split_fault(int64_t ep_size, int64_t experts, int ranks);

}  // namespace drawbar::config
