// Turns a request for a plugin into a loaded plugin with checked options.
#pragma once

#include "config/reader.hpp"
#include "host/instance.hpp"
#include "plugins/search.hpp"

namespace drawbar::config {

// A plugin that the config asks for, before its options are checked.
struct PluginRequest {
  std::string kind;
  std::string name;
  std::string key;                                  // the key that asked for it
  std::string params;                               // the path of its block of options
  Json implied = Json::object();                    // values from other keys, for options that the block leaves out
  Json forced = Json::object();                     // values that hold whatever the block says
  std::map<std::string, std::string> aliases = {};  // maps an option to a DeepSpeed key that also sets it
  std::set<std::string> other_params = {};          // keys of the block that are not for the plugin
  bool tolerates_unknown_params = false;
  std::string mode = {};
};

// Loads the plugin and checks its options. Problems go to the reader, and then nothing is returned.
std::optional<host::Choice> choose(Reader& reader, const plugins::Search& search, const PluginRequest& request);

// The same for an optimizer class of Python, which is named as "module:Class". The choice has no functions.
std::optional<host::Choice> choose_class(Reader& reader, const std::string& reference);

// Returns the {"type", "params"} block that selects this plugin with these options.
Json to_json(const host::Choice& choice);

}  // namespace drawbar::config
