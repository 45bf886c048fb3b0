#include "cli/schema_formats.hpp"

#include <boost/algorithm/string/join.hpp>
#include <boost/algorithm/string/replace.hpp>

#include "config/key_reference.hpp"

namespace drawbar::cli {
namespace {

using util::Json;

Json default_of(const OptionInfo& declared) {
  return declared.default_json ? Json::parse(*declared.default_json) : Json();
}

Json entry_for(const OptionInfo& declared) {
  Json entry{{"description", declared.help},
             {"anyOf", {Json::parse(declared.json_schema), {{"enum", {"auto", nullptr}}}}}};
  if (const Json usual = default_of(declared); !usual.is_null()) entry["default"] = usual;
  return entry;
}

Json options_of(const PluginInfo& plugin) {
  Json properties = Json::object();
  for (const OptionInfo& option : plugin.options) properties[option.name] = entry_for(option);
  return properties;
}

// Returns the schema's node at a dotted path, creating it if need be. A block allows only the keys that are added to
// it, but "params" allows any.
Json& node_at(Json& block, std::string_view path) {
  const std::string key(path.substr(0, path.find('.')));
  if (key != "*") block.emplace("additionalProperties", false);
  Json& child = key == "*" ? block["additionalProperties"] : block["properties"][key];
  if (key == "params" || key == "moe") child["additionalProperties"] = true;
  return key.size() == path.size() ? child : node_at(child, path.substr(key.size() + 1));
}

void add_choice(Json& block, const char* type_key, const char* params_key, const PluginInfo& plugin) {
  const Json names = plugin.type_names;
  for (const Json& name : names) block["properties"][type_key]["examples"].push_back(name);
  node_at(block, params_key)["type"] = {"object", "null"};
  block["allOf"].push_back({{"if", {{"properties", {{type_key, {{"enum", names}}}}}, {"required", {type_key}}}},
                            {"then", {{"properties", {{params_key, {{"properties", options_of(plugin)}}}}}}}});
}

void add_plugin(Json& schema, const config::KeyReference& reference, const PluginInfo& plugin) {
  if (plugin.kind == "layer") {
    if (std::ranges::count(reference.layer_blocks, plugin.name) > 0)
      node_at(schema, plugin.name)["properties"].update(options_of(plugin));
  } else if (plugin.kind != "curriculum") {
    add_choice(node_at(schema, plugin.kind), "type", "params", plugin);
  } else {
    for (const OptionInfo& key : reference.keys) {
      const std::string_view path = key.name;
      if (path.ends_with(".schedule_type"))
        add_choice(node_at(schema, path.substr(0, path.rfind('.'))), "schedule_type", "schedule_config", plugin);
    }
  }
}

constexpr const char* table_head = "| Key | Values | Default | Meaning |\n|---|---|---|---|\n";

std::string table_row(const std::string& name, const OptionInfo& declared) {
  std::string usual = !declared.default_json ? "required" : "";
  if (!default_of(declared).is_null()) usual = "`" + *declared.default_json + "`";
  std::string row = "|";
  for (const std::string& cell : {"`" + name + "`", declared.values, usual, declared.help})
    row += " " + boost::replace_all_copy(cell, "|", "\\|") + " |";
  return row + "\n";
}

// Lists the keys in Markdown, with one item for each block of the config.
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

Json json_schema(const std::vector<PluginInfo>& plugins) {
  Json schema{{"$schema", "http://json-schema.org/draft-07/schema#"}, {"title", "Drawbar config"}, {"type", "object"}};
  node_at(schema, "$schema") = {{"type", "string"}};
  node_at(schema, "plugin_paths") = {{"description", "folders to search for plugins first"},
                                     {"type", {"array", "string"}},
                                     {"items", {{"type", "string"}}}};
  node_at(schema, "data_types.keep_in_fp32_modules") = {
      {"description", "in Python, patterns for the tensors that stay in fp32 in a 16-bit run"},
      {"type", {"array", "string"}},
      {"items", {{"type", "string"}}}};
  const Json group{{"names", {{"type", {"array", "string"}}, {"items", {{"type", "string"}}}}},
                   {"type", {{"type", "string"}}},
                   {"params", {{"type", "object"}}}};
  node_at(schema, "optimizer.groups") = {
      {"description", "parameter groups, by patterns for the parameters' names"},
      {"type", "array"},
      {"items", {{"properties", group}, {"required", {"names"}}, {"additionalProperties", false}}}};
  const config::KeyReference reference = config::key_reference(plugins);
  const config::UnsupportedKeys& unsupported = reference.unsupported;
  for (const auto& [paths, fate] : {std::pair{unsupported.tuning, "tunes DeepSpeed, and has no effect here"},
                                    {unsupported.output, "not built, so it gives no output"},
                                    {unsupported.result, "not built, and refused if it is switched on"}}) {
    for (const std::string& path : paths) node_at(schema, path)["description"] = fate;
  }
  for (const OptionInfo& key : reference.keys) node_at(schema, key.name) = entry_for(key);
  for (const auto& [path, option] : reference.aliases) node_at(schema, path) = entry_for(option);
  for (const PluginInfo& plugin : plugins) add_plugin(schema, reference, plugin);
  return schema;
}

std::string markdown_reference(const std::vector<PluginInfo>& plugins) {
  std::string text =
      "# Config reference\n\n`drawbar schema --markdown` writes this page. [Config](config.md) has the rules.\n\n## "
      "Keys\n\n";
  text += table_head;
  const config::KeyReference reference = config::key_reference(plugins);
  for (const OptionInfo& key : reference.keys) text += table_row(key.name, key);
  for (const auto& [path, option] : reference.aliases) text += table_row(path, option);

  config::UnsupportedKeys unsupported = reference.unsupported;
  std::erase_if(unsupported.tuning, [&](const std::string& path) { return reference.aliases.contains(path); });
  text += "\n## Keys that only tune DeepSpeed, and get a note\n\n" + listing(unsupported.tuning) +
          "\n## Keys that ask for output that is not built, and get a warning\n\n" + listing(unsupported.output) +
          "\n## Keys that would change the result, and are refused if switched on\n\n" + listing(unsupported.result) +
          "\n## Plugins\n";
  for (const PluginInfo& plugin : plugins) {
    text += "\n### " + plugin.kind + " `" + boost::join(plugin.type_names, "`, `") + "`\n\n" + plugin.summary + ".\n" +
            (plugin.options.empty() ? "" : std::string("\n") + table_head);
    for (const OptionInfo& option : plugin.options) text += table_row(option.name, option);
  }
  return text;
}

}  // namespace drawbar::cli
