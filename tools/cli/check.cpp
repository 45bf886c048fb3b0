#include <cmath>
#include <iostream>

#include "cli/commands.hpp"
#include "drawbar/util/log.hpp"
#include "train/memory.hpp"

namespace drawbar::cli {

int check(const CheckRequest& request) {
  if (!request.config && !request.model) throw InputError("no CONFIG is given; see `drawbar check --help`");
  const auto model = request.model ? std::optional(train::find_model(*request.model, request.context)) : std::nullopt;
  const Config config = train::complete_config(request, request.ranks, model ? &*model : nullptr);
  const ResolvedConfig resolved(config, request.ranks, request.is_strict);
  resolved.dry_run();
  util::note(resolved.summary());
  for (int stage = 0; model && resolved.has_optimizer_plugin() && stage <= 3; ++stage) {
    const auto [memory, disk] = train::estimate_megabytes(*model, resolved, request.ranks, stage);
    util::print("memory a rank at stage " + std::to_string(stage) + ": about " + std::to_string(std::lround(memory)) +
                " MiB" + (disk > 0 ? ", and " + std::to_string(std::lround(disk)) + " MiB on NVMe" : ""));
  }
  std::cout << resolved.json() << '\n';
  return 0;
}

}  // namespace drawbar::cli
