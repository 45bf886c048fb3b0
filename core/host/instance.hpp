// Creates and destroys the instance of a plugin of any kind, and turns its failures into exceptions.
#pragma once

#include <memory>

#include "host/options.hpp"
#include "host/plugin.hpp"

namespace drawbar::host {

// A chosen plugin with its checked options: all that is needed to make an instance.
struct Choice {
  Plugin plugin;
  Options options;
  const drawbar_host* services = nullptr;  // the host table that the plugin may call
  std::string origin;                      // the config's file and line that ask for it
  std::string mode{};                      // shown after its name, as in "fused_adam (L2 decay)"

  std::string label() const { return plugin.name() + (mode.empty() ? "" : " (" + mode + ")"); }
};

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
