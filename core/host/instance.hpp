#pragma once

#include <memory>

#include "host/options.hpp"
#include "host/plugin.hpp"

namespace drawbar::host {

// A plugin with checked options.
struct Choice {
  Plugin plugin;
  Options options;
  std::string origin;                // where the config asks for it
  std::string mode{};                // what the user should know beside its name
  std::shared_ptr<void> instance{};  // of a built-in plugin, which the core makes itself

  std::string label() const { return plugin.name() + (mode.empty() ? "" : " (" + mode + ")"); }
};

// The table of services that every plugin gets. Defined beside the tensor code, which it runs on.
const drawbar_host& services();

// One instance of a plugin. Copies share it.
class Instance {
 public:
  explicit Instance(Choice choice);

  void* get() const { return instance_.get(); }
  std::shared_ptr<void> share() const { return instance_; }
  const Choice& choice() const { return choice_; }
  const Plugin& plugin() const { return choice_.plugin; }

  // Turns a failed status into InputError, PeerError or Error, naming the plugin.
  void check(drawbar_status status) const {
    if (status.code != DRAWBAR_SUCCESS) fail(status.code, status.message != nullptr ? status.message : "it failed");
  }
  [[noreturn]] void fail(int32_t code, const std::string& message) const;

 private:
  Choice choice_;
  std::shared_ptr<void> instance_;
};

}  // namespace drawbar::host
