// The plugins that are installed, as `drawbar plugins` shows them.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace drawbar {

// An option of a plugin, or a key of the config.
struct OptionInfo {
  std::string name;
  std::string help;
  std::string values;                       // the allowed values in words, such as "a number in [0, 1)"
  std::string json_schema;                  // the same as a JSON Schema; empty if the declaration is faulty
  std::optional<std::string> default_json;  // absent if the option is required, and "null" if it may stay unset
};

struct PluginInfo {
  std::filesystem::path file;  // or "module:Class"
  std::string kind;
  std::string name;
  std::string version;
  std::string summary;
  std::string abi_version;  // empty for a class
  bool takes_cuda;
  std::vector<std::string> type_names;  // the values of "type" that choose it, its own name first
  std::vector<OptionInfo> options;
  std::optional<std::string> option_fault;  // the first mistake in its option table
};

const std::vector<std::string>& plugin_kinds();

// The .so files in DRAWBAR_PLUGIN_PATH, in pip's packages and in the install folder, in search order.
std::vector<std::filesystem::path> plugin_files();

// Returns the name of the plugin that a "type" in a config chooses by default, such as "fused_adam" for "AdamW".
std::string plugin_named(const std::string& type);

// Returns the first plugin file of that name for each kind that has one. Throws InputError if there is none, and no
// installed optimizer class of that name either.
std::vector<std::filesystem::path> plugin_files(const std::string& name);

// Returns "module:Class" if a config would choose an installed optimizer class by this name.
std::optional<std::string> optimizer_class_named(const std::string& name);

// Imports an installed optimizer class, and throws InputError if that fails.
PluginInfo describe_optimizer_class(const std::string& name);

// Both functions load the file into this process, and throw InputError if it is not a usable plugin.
// `why_plugin_is_unavailable` returns the reason if the plugin cannot work on this machine. It may initialize CUDA.
PluginInfo describe_plugin(const std::filesystem::path& file);
std::optional<std::string> why_plugin_is_unavailable(const std::filesystem::path& file);

// The name that a plugin's file must have. Throws InputError if no config could choose such a plugin.
std::string plugin_file_name(const std::string& kind, const std::string& name);

}  // namespace drawbar
