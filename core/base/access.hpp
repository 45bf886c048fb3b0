// Lets the library reach the private members of its public classes.
#pragma once

#include <utility>

#include "drawbar/detail.hpp"

namespace drawbar {

class ProcessGroup;

// These are templates, so that this file needs none of those classes' headers.
struct detail::Access {
  static const auto& document_of(const auto& config) { return *config.document_; }
  static const auto& settings_of(const auto& resolved) { return *resolved.settings_; }
  static auto& runner_of(const auto& layer) { return *layer.runner_; }
  static auto& deferred_of(auto& module) { return module.deferred_; }
  static auto& state_of(const auto& unit) { return *unit.state_; }

  template <class Config>
  static Config config_of(auto document) {
    return Config(std::move(document));
  }

  template <class Group = ProcessGroup>
  static Group group_on(auto communicator) {
    return Group(std::move(communicator));
  }
};

using detail::Access;

}  // namespace drawbar
