#include <sstream>

#include "config/choice.hpp"
#include "config/option_check.hpp"
#include "config/settings.hpp"
#include "conformance/check.hpp"
#include "conformance/class_plugin.hpp"
#include "plugins/classes.hpp"
#include "plugins/load.hpp"

namespace drawbar::conformance {
namespace {

Json modest_value(const drawbar_option& option, bool prefers_whole) {
  if (prefers_whole && config::conform_value(20, option)) return 20;
  const std::string choices = option.range != nullptr ? option.range : "text";
  for (const Json& candidate : {Json(0.01), Json(20), Json(1), Json(0), Json(0.5), Json(1000), Json(-1), Json{0.5, 0.5},
                                Json{2, 2}, Json(false), Json(choices.substr(0, choices.find('|')))}) {
    if (config::conform_value(candidate, option)) return candidate;
  }
  return nullptr;
}

}  // namespace

Subject::Subject(std::filesystem::path file, Json params, std::string origin)
    : file_(std::move(file)), params_(std::move(params)), origin_(std::move(origin)) {}

host::Plugin Subject::plugin() const { return is_class() ? plugins::describe_class(file_) : plugins::load(file_); }

Json Subject::params(const host::Plugin& plugin, const Json& changes) const {
  Json all = Json::object();
  for (const drawbar_option& option : plugin.options()) {
    if (option.default_json == nullptr) all[option.name] = modest_value(option, plugin.kind() == "curriculum");
  }
  all.update(params_);
  all.update(changes);
  return all;
}

Config Subject::config(const Json& changes) const {
  const host::Plugin plugin = plugins::load(file_);
  Json json{{"train_micro_batch_size_per_gpu", 1},
            {"gradient_clipping", 0},
            {"device", "cpu"},
            {"plugin_paths", {plugin.file().parent_path()}}};
  if (plugin.kind() == "curriculum") {
    json["curriculum_learning"] = {
        {"enabled", true},        {"curriculum_type", "seqlen"},    {"min_difficulty", 1},
        {"max_difficulty", 1000}, {"schedule_type", plugin.name()}, {"schedule_config", params(plugin, changes)}};
  } else if (plugin.kind() != "layer") {
    json[plugin.kind()] = {{"type", plugin.name()}, {"params", params(plugin, changes)}};
  }
  return Config::parse(json.dump(), origin_);
}

host::Choice Subject::choice(const Json& changes) const {
  if (is_class()) {
    const config::Document block{{{"optimizer", {{"params", params(plugin(), changes)}}}}, origin_, {}, {}};
    config::Reader reader(block);
    const std::optional<host::Choice> described = config::choose_class(reader, file_);
    reader.diagnostics().report();
    return with_class_functions(described.value());
  }
  if (const host::Plugin plugin = plugins::load(file_); plugin.kind() == "layer")
    return config::resolve_layer(config(), plugin.name(), params(plugin, changes).dump());
  const config::Settings settings = config::resolve(config(changes), 1);
  const auto schedule = settings.curricula.by_step ? settings.curricula.by_step->schedule : std::nullopt;
  for (const auto& chosen : {schedule, settings.optimizer, settings.scheduler, std::optional(settings.precision),
                             std::optional(settings.sharding), std::optional(settings.communication)}) {
    if (chosen && chosen->plugin.file().filename() == file_.filename()) return *chosen;
  }
  throw InputError("in a config, its name means one of DeepSpeed's own; give it another");
}

bool Subject::accepts(const Json& changes) const {
  try {
    const host::Instance accepted(choice(changes));
    return true;
  } catch (const InputError&) {
    return false;
  }
}

std::string show_number(double value) {
  std::ostringstream text;
  text.precision(8);
  text << value;
  return text.str();
}

}  // namespace drawbar::conformance
