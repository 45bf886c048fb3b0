#include "config/schema.hpp"

#include <boost/algorithm/string/join.hpp>
#include <boost/algorithm/string/replace.hpp>

#include "config/inert_keys.hpp"
#include "config/translate.hpp"

namespace drawbar::config {
namespace {

using Plugins = std::vector<host::Plugin>;

// The declaration of each key that stands for an option of a plugin.
std::map<std::string, drawbar_option> aliases_among(const Plugins& plugins) {
  std::map<std::string, drawbar_option> aliases;
  for (const Wish& wish : wishes_with_aliases()) {
    for (const host::Plugin& plugin : plugins) {
      if (plugin.kind() != wish.kind || plugin.name() != wish.name) continue;
      for (const drawbar_option& option : plugin.options()) {
        if (wish.aliases.contains(option.name)) aliases[wish.aliases.at(option.name)] = option;
      }
    }
  }
  return aliases;
}

Json entry_for(const drawbar_option& declared) {
  Json entry{{"description", declared.help}, {"anyOf", {schema_of(declared), {{"enum", {"auto", nullptr}}}}}};
  if (const Json usual = default_of(declared); !usual.is_null()) entry["default"] = usual;
  return entry;
}

Json options_of(const host::Plugin& plugin) {
  Json properties = Json::object();
  for (const drawbar_option& option : plugin.options()) properties[option.name] = entry_for(option);
  return properties;
}

// Blocks take only the keys that are added to them, except that any plugin may have any "params".
Json& node_at(Json& block, std::string_view path) {
  const std::string key(path.substr(0, path.find('.')));
  if (key != "*") block.emplace("additionalProperties", false);
  Json& child = key == "*" ? block["additionalProperties"] : block["properties"][key];
  if (key == "params" || key == "moe") child["additionalProperties"] = true;
  return key.size() == path.size() ? child : node_at(child, path.substr(key.size() + 1));
}

void add_choice(Json& block, const char* type_key, const char* params_key, const host::Plugin& plugin) {
  const Json names = type_names_of(plugin.kind(), plugin.name());
  for (const Json& name : names) block["properties"][type_key]["examples"].push_back(name);
  node_at(block, params_key)["type"] = {"object", "null"};
  block["allOf"].push_back({{"if", {{"properties", {{type_key, {{"enum", names}}}}}, {"required", {type_key}}}},
                            {"then", {{"properties", {{params_key, {{"properties", options_of(plugin)}}}}}}}});
}

void add_plugin(Json& schema, const host::Plugin& plugin) {
  if (plugin.kind() == "layer") {
    if (wished_layer(plugin.name()).params == plugin.name())
      node_at(schema, plugin.name())["properties"].update(options_of(plugin));
  } else if (plugin.kind() != "curriculum") {
    add_choice(node_at(schema, plugin.kind()), "type", "params", plugin);
  } else {
    for (const drawbar_option& key : declared_keys()) {
      const std::string_view path = key.name;
      if (path.ends_with(".schedule_type"))
        add_choice(node_at(schema, path.substr(0, path.rfind('.'))), "schedule_type", "schedule_config", plugin);
    }
  }
}

constexpr const char* table_head = "| Key | Values | Default | Meaning |\n|---|---|---|---|\n";

std::string table_row(const std::string& name, const drawbar_option& declared) {
  std::string usual = declared.default_json == nullptr ? "required" : "";
  if (!default_of(declared).is_null()) usual = std::string("`") + declared.default_json + "`";
  std::string row = "|";
  for (const std::string& cell : {"`" + name + "`", describe_values(declared), usual, std::string(declared.help)})
    row += " " + boost::replace_all_copy(cell, "|", "\\|") + " |";
  return row + "\n";
}

// One item for each block.
std::string listing(const std::vector<std::string>& paths) {
  std::map<std::string, std::vector<std::string>> by_block;
  for (const std::string& path : paths) {
    const size_t start = path.rfind('.') + 1;
    by_block[start == 0 ? "" : "in `" + path.substr(0, start - 1) + "`: "].push_back(path.substr(start));
  }
  std::string text;
  for (const auto& [block, keys] : by_block) text += "- " + block + "`" + boost::join(keys, "`, `") + "`\n";
  return text;
}

}  // namespace

Json json_schema(const Plugins& plugins) {
  Json schema{{"$schema", "http://json-schema.org/draft-07/schema#"}, {"title", "Drawbar config"}, {"type", "object"}};
  node_at(schema, "$schema") = {{"type", "string"}};
  node_at(schema, "plugin_paths") = {{"description", "folders to search for plugins first"},
                                     {"type", {"array", "string"}},
                                     {"items", {{"type", "string"}}}};
  const InertKeys inert = inert_keys();
  for (const auto& [paths, fate] : {std::pair{inert.tuning, "tunes DeepSpeed, and has no effect here"},
                                    {inert.output, "not built, so it gives no output"},
                                    {inert.result, "not built, and refused if it is switched on"}}) {
    for (const std::string& path : paths) node_at(schema, path)["description"] = fate;
  }
  for (const drawbar_option& key : declared_keys()) node_at(schema, key.name) = entry_for(key);
  for (const auto& [path, option] : aliases_among(plugins)) node_at(schema, path) = entry_for(option);
  for (const host::Plugin& plugin : plugins) add_plugin(schema, plugin);
  return schema;
}

std::string markdown_reference(const Plugins& plugins) {
  std::string text =
      "# Config reference\n\n`drawbar schema --markdown` writes this page. [Config](config.md) has the rules.\n\n## "
      "Keys\n\n";
  text += table_head;
  for (const drawbar_option& key : declared_keys()) text += table_row(key.name, key);
  const std::map<std::string, drawbar_option> aliases = aliases_among(plugins);
  for (const auto& [path, option] : aliases) text += table_row(path, option);

  InertKeys inert = inert_keys();
  std::erase_if(inert.tuning, [&](const std::string& path) { return aliases.contains(path); });
  text += "\n## Keys that only tune DeepSpeed, and get a note\n\n" + listing(inert.tuning) +
          "\n## Keys that ask for output that is not built, and get a warning\n\n" + listing(inert.output) +
          "\n## Keys that would change the result, and are refused if switched on\n\n" + listing(inert.result) +
          "\n## Plugins\n";
  for (const host::Plugin& plugin : plugins) {
    text += "\n### " + plugin.kind() + " `" + boost::join(type_names_of(plugin.kind(), plugin.name()), "`, `") +
            "`\n\n" + plugin.descriptor().summary + ".\n" +
            (plugin.options().empty() ? "" : std::string("\n") + table_head);
    for (const drawbar_option& option : plugin.options()) text += table_row(option.name, option);
  }
  return text;
}

}  // namespace drawbar::config
