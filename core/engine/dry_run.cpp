#include "engine/dry_run.hpp"

#include "host/curriculum.hpp"
#include "host/precision.hpp"
#include "host/scheduler.hpp"

namespace drawbar::engine {

void dry_run(const config::Settings& settings, int64_t group_count) {
  const host::Instance communication(settings.communication);
  const host::Instance sharding(settings.sharding);
  host::Precision(settings.precision).types({settings.gpu_wish ? DRAWBAR_CUDA : DRAWBAR_CPU, 0});
  for (const config::Curriculum& curriculum : settings.curricula.all()) {
    if (curriculum.schedule) host::Curriculum(*curriculum.schedule, curriculum.lowest, curriculum.highest)(1);
  }
  // Without a number of experts, only the program knows what fits.
  if (settings.moe && host::find_option(settings.moe->options, "num_experts")->is_set)
    const host::Instance moe(*settings.moe);
  const std::optional<host::Instance> optimizer(settings.optimizer);
  const std::optional<host::Scheduler> scheduler(settings.scheduler);
  for (int64_t group = 0; group < group_count && optimizer && scheduler; ++group) {
    host::Options options = optimizer->choice().options;
    scheduler->apply(1, group, group_count, options);
  }
}

}  // namespace drawbar::engine
