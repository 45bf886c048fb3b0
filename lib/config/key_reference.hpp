// Lists every key that a config may have, for `drawbar schema`.
#pragma once

#include <map>

#include "drawbar/plugins.hpp"

namespace drawbar::config {

// The DeepSpeed keys that Drawbar does not act on.
struct UnsupportedKeys {
  std::vector<std::string> tuning;  // these only affect speed, and get a note
  std::vector<std::string> output;  // these get a warning if they ask for any output
  std::vector<std::string> result;  // these get an error if they would change the result
};

struct KeyReference {
  std::vector<OptionInfo> keys;               // each name is a path, in which * stands for any one key
  std::map<std::string, OptionInfo> aliases;  // the DeepSpeed keys that set an option of a plugin, with that option
  UnsupportedKeys unsupported;
  std::vector<std::string> layer_blocks;  // the layer plugins whose options are a top-level block
};

KeyReference key_reference(const std::vector<PluginInfo>& plugins);

}  // namespace drawbar::config
