#include <iostream>

#include "cli/commands.hpp"
#include "config/settings.hpp"
#include "engine/dry_run.hpp"
#include "process/log.hpp"
#include "train/request.hpp"

namespace drawbar::cli {

int check(const CheckRequest& request) {
  Config config = Config::load(request.config);
  train::apply_overrides(config, request.overrides);
  const config::Settings settings = config::resolve(config, request.ranks, request.is_strict);
  engine::dry_run(settings);
  process::note(config::summarize(settings, settings.optimizer ? settings.optimizer->label() : "left to the program"));
  std::cout << settings.json << '\n';
  return 0;
}

}  // namespace drawbar::cli
