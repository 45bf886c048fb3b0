#include <cmath>
#include <iostream>

#include "cli/commands.hpp"
#include "engine/dry_run.hpp"
#include "process/log.hpp"
#include "train/memory.hpp"

namespace drawbar::cli {
namespace {

// With a model, the config is the one that `train` would use.
Config config_of(const CheckRequest& request, const std::optional<train::ModelSource>& model) {
  train::Request run;
  run.config = request.config;
  run.overrides = request.overrides;
  if (model) return train::complete_config(run, request.ranks, *model);
  if (!request.config) throw InputError("no CONFIG is given; see `drawbar check --help`");
  Config config = Config::load(*request.config);
  train::apply_overrides(config, request.overrides);
  return config;
}

}  // namespace

int check(const CheckRequest& request) {
  const auto model = request.model ? std::optional(train::find_model(*request.model, request.context)) : std::nullopt;
  const config::Settings settings = config::resolve(config_of(request, model), request.ranks, request.is_strict);
  engine::dry_run(settings);
  process::note(config::summarize(settings, settings.optimizer ? settings.optimizer->label() : "left to the program"));
  for (int stage = 0; model && settings.optimizer && stage <= 3; ++stage) {
    process::print("memory a rank at stage " + std::to_string(stage) + ": about " +
                   std::to_string(std::lround(train::estimate_megabytes(*model, settings, request.ranks, stage))) +
                   " MiB");
  }
  std::cout << settings.json << '\n';
  return 0;
}

}  // namespace drawbar::cli
