#include "config/key_reference.hpp"

#include "config/translate.hpp"
#include "config/unsupported_keys.hpp"

namespace drawbar::config {

KeyReference key_reference(const std::vector<PluginInfo>& plugins) {
  KeyReference reference;
  reference.unsupported = unsupported_keys();
  for (const drawbar_option& key : declared_keys()) reference.keys.push_back(describe_option(key));
  for (const PluginRequest& request : requests_with_aliases()) {
    for (const PluginInfo& plugin : plugins) {
      if (plugin.kind != request.kind || plugin.name != request.name) continue;
      for (const OptionInfo& option : plugin.options) {
        if (request.aliases.contains(option.name)) reference.aliases[request.aliases.at(option.name)] = option;
      }
    }
  }
  for (const PluginInfo& plugin : plugins) {
    if (plugin.kind == "layer" && requested_layer(plugin.name).params == plugin.name)
      reference.layer_blocks.push_back(plugin.name);
  }
  return reference;
}

}  // namespace drawbar::config
