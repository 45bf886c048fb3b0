#include "config/choice.hpp"

#include "config/option_check.hpp"
#include "drawbar/error.hpp"
#include "drawbar/util/log.hpp"
#include "machine/services.hpp"
#include "os/spelling.hpp"
#include "plugins/classes.hpp"

namespace drawbar::config {
namespace {

using util::quote;

void refuse_unknown_options(Reader& reader, const PluginRequest& request, const host::Plugin& plugin) {
  std::vector<std::string> names;
  for (const drawbar_option& option : plugin.options()) names.emplace_back(option.name);
  for (const auto& [key, value] : reader.document().at(request.params).items()) {
    if (std::ranges::count(names, key) > 0 || request.other_params.contains(key)) continue;
    const std::string path = join_path(request.params, key);
    const auto meant = os::nearest(key, names);
    const auto report = request.tolerates_unknown_params ? &Reader::warn : &Reader::error;
    (reader.*report)(path, "unknown key " + quote(path) + "; " +
                               (meant ? "did you mean " + quote(*meant) + "?"
                                      : "the options of " + plugin.name() + " are " + util::listed(names)));
  }
}

Json value_of(Reader& reader, const PluginRequest& request, const drawbar_option& option) {
  if (request.forced.contains(option.name)) return request.forced.at(option.name);
  const std::string path = join_path(request.params, option.name);
  std::optional<Json> value = reader.checked(path, option);
  if (const auto alias = request.aliases.find(option.name); alias != request.aliases.end()) {
    const std::optional<Json> other = reader.checked(alias->second, option);
    if (value && other && *value != *other) reader.note(path, quote(path) + " overrides " + quote(alias->second));
    if (!value) value = other;
  }
  if (!value && request.implied.contains(option.name)) value = conform_value(request.implied.at(option.name), option);
  if (value) return *value;
  if (option.default_json == nullptr && reader.value(path).is_null()) {
    reader.error(
        path, quote(path) +
                  (reader.document().at(path) == "auto" ? " is \"auto\", but the program gives no value and it" : "") +
                  " has no default; give it " + describe_values(option) +
                  (*option.help != '\0' ? std::string(" (") + option.help + ")" : ""));
  }
  return default_of(option);
}

std::optional<host::Choice> load_and_check(Reader& reader, const PluginRequest& request,
                                           const std::function<host::Plugin()>& load) {
  const size_t errors_before = reader.diagnostics().errors.size();
  const bool has_params = !reader.value(request.params).is_null();
  if (has_params && !reader.value(request.params).is_object()) reader.block(request.params);
  std::optional<host::Plugin> plugin;
  try {
    plugin = load();
  } catch (const InputError& error) {
    reader.error(request.key, quote(request.key) + ": " + error.what());
    for (const auto& [option, path] : request.aliases) reader.value(path);
    return std::nullopt;
  }
  host::Choice choice{
      *plugin,
      {},
      &machine::services(),
      reader.document().origin_of(reader.value(request.params).is_null() ? request.key : request.params)};
  if (reader.value(request.params).is_object()) refuse_unknown_options(reader, request, *plugin);
  for (const drawbar_option& option : plugin->options()) {
    if (const auto fault = declaration_fault(option)) {
      reader.error(request.key, plugin->file().string() + ": " + *fault + "; fix the plugin's option table");
      return std::nullopt;
    }
    choice.options.push_back(typed_option(option, value_of(reader, request, option)));
  }
  for (const auto& [option, path] : request.aliases) {
    if (host::find_option(choice.options, option) == nullptr && !reader.value(path).is_null()) {
      reader.note(path, quote(path) + " has no effect on " + plugin->name());
    }
  }
  for (const auto& [option, value] : request.implied.items()) {
    if (host::find_option(choice.options, option) == nullptr && value != false)
      reader.warn(request.key,
                  "the config implies the option " + quote(option) + ", which " + plugin->name() + " lacks");
  }
  if (reader.diagnostics().errors.size() > errors_before) return std::nullopt;
  choice.mode = request.mode;
  return choice;
}

}  // namespace

std::optional<host::Choice> choose(Reader& reader, const plugins::Search& search, const PluginRequest& request) {
  return load_and_check(reader, request, [&] { return search.load(request.kind, request.name); });
}

std::optional<host::Choice> choose_class(Reader& reader, const std::string& reference) {
  const PluginRequest request{
      .kind = "optimizer", .name = reference, .key = "optimizer.type", .params = "optimizer.params"};
  return load_and_check(reader, request, [&] { return plugins::describe_class(reference); });
}

Json to_json(const host::Choice& choice) {
  Json params = Json::object();
  for (size_t i = 0; i < choice.options.size(); ++i) {
    const host::Option& option = choice.options[i];
    if (!option.is_set) continue;
    Json& value = params[option.name];
    switch (choice.plugin.options()[i].type) {
      case DRAWBAR_OPTION_NUMBER: value = option.number; break;
      case DRAWBAR_OPTION_INTEGER: value = static_cast<int64_t>(option.number); break;
      case DRAWBAR_OPTION_BOOL: value = option.number != 0; break;
      case DRAWBAR_OPTION_TEXT: value = option.text; break;
      default: value = option.numbers.size() == 1 ? Json(option.numbers[0]) : Json(option.numbers);
    }
  }
  return {{"type", choice.plugin.name()}, {"params", params}};
}

}  // namespace drawbar::config
