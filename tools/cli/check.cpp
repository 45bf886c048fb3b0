#include <cmath>
#include <iostream>

#include "cli/commands.hpp"
#include "engine/dry_run.hpp"
#include "process/log.hpp"
#include "train/memory.hpp"

namespace drawbar::cli {

int check(const CheckRequest& request) {
  if (!request.config && !request.model) throw InputError("no CONFIG is given; see `drawbar check --help`");
  const auto model = request.model ? std::optional(train::find_model(*request.model, request.context)) : std::nullopt;
  const Config config = train::complete_config(request, request.ranks, model ? &*model : nullptr);
  const config::Settings settings = config::resolve(config, request.ranks, request.is_strict);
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
