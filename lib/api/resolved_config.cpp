#include "drawbar/resolved_config.hpp"

#include "api/state_bytes.hpp"
#include "base/access.hpp"
#include "config/document.hpp"
#include "config/mesh_keys.hpp"
#include "config/settings.hpp"
#include "host/precision.hpp"
#include "host/scheduler.hpp"
#include "machine/gpus.hpp"
#include "plugins/curriculum.hpp"

namespace drawbar {

MeshShape mesh_shape(const Config& config) { return config::mesh_shape_of(Access::document_of(config)); }

ResolvedConfig::ResolvedConfig(const Config& config, int ranks, bool strict, const Program& program)
    : source_(config), settings_(std::make_shared<config::Settings>(config::resolve(config, ranks, strict, program))) {}

ResolvedConfig ResolvedConfig::for_weights(const Config& config) {
  const config::Document& whole = Access::document_of(config);
  config::Document part = whole;
  part.root = {{"train_batch_size", 1}};
  for (const char* path : {"fp16.enabled", "bf16.enabled", "bfloat16.enabled", "precision", "plugin_paths",
                           "data_types.keep_in_fp32_modules", "zero_optimization.stage",
                           "zero_optimization.enable_sanity_checks", "zero_optimization.cpu_offload_param",
                           "zero_optimization.offload_param.device", "zero_optimization.offload_param.nvme_path"}) {
    const util::Json& value = whole.at(path);
    if (!value.is_null() && value != "auto") part.set(path, value, whole.origin_of(path));
  }
  return {Access::config_of<Config>(std::move(part)), 1, false, {.is_python = true}};
}

Config ResolvedConfig::config() const {
  return Access::config_of<Config>(config::Document{util::Json::parse(settings_->json), "resolved config", {}, {}});
}

std::string ResolvedConfig::json() const { return settings_->json; }

std::string ResolvedConfig::summary() const {
  const util::Json::json_pointer type("/optimizer/type");
  const std::string other = util::Json::parse(settings_->json).value(type, "left to the program");
  return config::summarize(*settings_, settings_->optimizer ? settings_->optimizer->label() : other);
}

bool ResolvedConfig::has_optimizer_plugin() const { return settings_->optimizer.has_value(); }
bool ResolvedConfig::has_scheduler_plugin() const { return settings_->schedule.has_value(); }

bool ResolvedConfig::optimizer_has_option(std::string_view name) const {
  return settings_->optimizer && host::find_option(settings_->optimizer->options, name) != nullptr;
}

ParameterBytes ResolvedConfig::parameter_bytes() const {
  const drawbar_types types = host::Precision(settings_->precision).types({DRAWBAR_CPU, 0});
  return {drawbar_type_bytes(types.weight), drawbar_type_bytes(types.compute), drawbar_type_bytes(types.accumulation)};
}

StateBytes ResolvedConfig::state_bytes(const std::string& parameter, const std::vector<int64_t>& shape) const {
  return state_bytes_of(*settings_, parameter, shape, host::Precision(settings_->precision).types({DRAWBAR_CPU, 0}));
}

Rates ResolvedConfig::rates(int64_t step, const Rates& own, int64_t group, int64_t group_count) const {
  if (!settings_->schedule) return own;
  host::Options options{{"lr", true, own.lr, "", {}}, {"betas", true, 0, "", own.betas}};
  host::Scheduler(*settings_->schedule).apply(step, group, group_count, options);
  return {options[0].number, options[1].numbers};
}

int64_t ResolvedConfig::difficulty(int64_t step) const {
  const std::optional<config::Curriculum>& curriculum = settings_->curricula.by_step;
  if (!curriculum || !curriculum->schedule) throw Error("difficulty: \"curriculum_learning\" names no plugin");
  return plugins::Curriculum(*curriculum->schedule, curriculum->lowest, curriculum->highest)(step);
}

void ResolvedConfig::refuse_python_keys() const {
  if (!settings_->python_keys.empty()) throw InputError(settings_->python_keys.front());
}

void ResolvedConfig::require_device() const {
  if (settings_->gpu_request) machine::require_gpu(*settings_->gpu_request);
}

void ResolvedConfig::dry_run(int64_t group_count) const {
  const config::Settings& settings = *settings_;
  const host::Instance communication(settings.communication);
  const host::Instance sharding(settings.sharding);
  host::Precision(settings.precision).types({settings.gpu_request ? DRAWBAR_CUDA : DRAWBAR_CPU, 0});
  for (const config::Curriculum& curriculum : settings.curricula.all()) {
    if (curriculum.schedule) plugins::Curriculum(*curriculum.schedule, curriculum.lowest, curriculum.highest)(1);
  }
  // Without a number of experts, only the program knows what fits.
  if (settings.moe && host::find_option(settings.moe->options, "num_experts")->is_set)
    const host::Instance moe(*settings.moe);
  for (const auto& [group, choice] : settings.named_groups) const host::Instance of_group(choice);
  if (settings.optimizer) state_bytes("layers.0.weight", {256, 256});
  const std::optional<host::Instance> optimizer(settings.optimizer);
  const std::optional<host::Scheduler> scheduler(settings.scheduler);
  for (int64_t group = 0; group < group_count && optimizer && scheduler; ++group) {
    host::Options options = optimizer->choice().options;
    scheduler->apply(1, group, group_count, options);
  }
}

}  // namespace drawbar
