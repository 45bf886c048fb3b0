#include "drawbar/resolved_config.hpp"

#include "base/access.hpp"
#include "config/document.hpp"
#include "config/settings.hpp"
#include "host/curriculum.hpp"
#include "host/optimizer.hpp"
#include "host/precision.hpp"
#include "host/scheduler.hpp"
#include "tensor/device.hpp"

namespace drawbar {

ResolvedConfig::ResolvedConfig(const Config& config, int ranks, bool strict)
    : settings_(std::make_shared<config::Settings>(config::resolve(config, ranks, strict))) {}

Config ResolvedConfig::config() const {
  return Access::config_of<Config>(config::Document{util::Json::parse(settings_->json), "resolved config", {}, {}});
}

std::string ResolvedConfig::json() const { return settings_->json; }

std::string ResolvedConfig::summary() const {
  return config::summarize(*settings_, settings_->optimizer ? settings_->optimizer->label() : "left to the program");
}

bool ResolvedConfig::optimizer_has_option(std::string_view name) const {
  return settings_->optimizer && host::find_option(settings_->optimizer->options, name) != nullptr;
}

ParameterBytes ResolvedConfig::parameter_bytes() const {
  if (!settings_->optimizer) throw Error("parameter_bytes: the config names no optimizer");
  const drawbar_types types = host::Precision(settings_->precision).types({DRAWBAR_CPU, 0});
  const host::Optimizer optimizer(*settings_->optimizer);
  constexpr std::array<int64_t, 2> shape{1024, 1024};
  const drawbar_needs needs =
      optimizer.needs({sizeof(drawbar_parameter), "weight", shape.data(), 2, shape[0] * shape[1]});
  int64_t arrays = types.weight != DRAWBAR_FP32 ? 1 : 0;
  for (size_t slot = 0; slot < optimizer.slots().size(); ++slot)
    arrays += optimizer.slots()[slot].extent == DRAWBAR_PER_ELEMENT && host::uses_slot(needs, slot) ? 1 : 0;
  return {drawbar_type_bytes(types.weight), drawbar_type_bytes(types.compute), drawbar_type_bytes(types.accumulation),
          arrays * drawbar_type_bytes(DRAWBAR_FP32)};
}

void ResolvedConfig::require_device() const {
  if (settings_->gpu_request) tensor::require_gpu(*settings_->gpu_request);
}

void ResolvedConfig::dry_run(int64_t group_count) const {
  const config::Settings& settings = *settings_;
  const host::Instance communication(settings.communication);
  const host::Instance sharding(settings.sharding);
  host::Precision(settings.precision).types({settings.gpu_request ? DRAWBAR_CUDA : DRAWBAR_CPU, 0});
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

}  // namespace drawbar
