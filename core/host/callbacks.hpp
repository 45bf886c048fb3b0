// Turns member functions into the C callbacks of a host table.
#pragma once

#include <drawbar/sdk/plugin.hpp>
#include <exception>
#include <utility>

#include "host/instance.hpp"

namespace drawbar::host {

// `Self` derives from this and hands the plugin a `Handle` to itself. An exception cannot pass through the plugin's C
// code, so it is stored, and thrown again by `check`.
template <class Self, class Handle>
class Callbacks {
 public:
  // Rethrows the exception that made a callback fail, or else throws the failure that the plugin reports.
  void check(const Instance& plugin, drawbar_status status) {
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
    plugin.check(status);
  }

 private:
  friend Self;
  Callbacks() = default;

  Handle* handle() { return reinterpret_cast<Handle*>(static_cast<Self*>(this)); }

  template <auto method, class... Arguments>
  static drawbar_status call(Handle* handle, Arguments... arguments) {
    Self& self = *reinterpret_cast<Self*>(handle);
    return sdk::guarded([&] {
      try {
        (self.*method)(arguments...);
      } catch (...) {
        self.failure_ = std::current_exception();
        throw;
      }
    });
  }

  std::exception_ptr failure_;
};

}  // namespace drawbar::host
