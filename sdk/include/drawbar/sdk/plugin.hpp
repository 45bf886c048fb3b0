// Header-only help for writing a plugin as a C++ class. The class has
//   static constexpr sdk::About about;                 its name, version and summary
//   static constexpr std::array options;               made with sdk::option
//   a constructor from const sdk::Setup&, or none
//   optionally  static void probe(),  which throws if the plugin cannot work on this machine
// and the members that its kind's header asks for. Exceptions become a status at the boundary.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

#include "../abi/plugin.h"

namespace drawbar::sdk {

class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, int32_t code = DRAWBAR_FAILURE)
      : std::runtime_error(message), code_(code) {}
  int32_t code() const { return code_; }

 private:
  int32_t code_;
};

// Refuses the user's options unless `condition` holds.
inline void require(bool condition, const std::string& message) {
  if (!condition) throw Error(message, DRAWBAR_BAD_INPUT);
}

// Turns a failed host call into an exception.
inline void check(drawbar_status status) {
  if (status.code != DRAWBAR_SUCCESS) throw Error(status.message, status.code);
}

template <class Work>
drawbar_status guarded(const Work& work) noexcept {
  const auto failure = [](int32_t code, std::string_view text) {
    static thread_local std::array<char, 2048> message;
    message.at(text.copy(message.data(), message.size() - 1)) = '\0';
    return drawbar_fail(code, message.data());
  };
  try {
    work();
    return drawbar_ok();
  } catch (const Error& error) {
    return failure(error.code(), error.what());
  } catch (const std::exception& error) {
    return failure(DRAWBAR_FAILURE, error.what());
  } catch (...) {
    return failure(DRAWBAR_FAILURE, "unknown exception");
  }
}

// A zeroed ABI struct with its size filled in.
template <class Struct>
constexpr Struct sized() {
  Struct value{};
  value.struct_size = sizeof(Struct);
  return value;
}

constexpr const char* required = nullptr;
constexpr const char* unset = "null";
constexpr const char* any_value = nullptr;

constexpr drawbar_option option(const char* name, int32_t type, const char* default_json, const char* range,
                                const char* help) {
  return {sizeof(drawbar_option), name, type, default_json, range, help};
}

constexpr drawbar_option number(const char* name, const char* default_json, const char* range, const char* help) {
  return option(name, DRAWBAR_OPTION_NUMBER, default_json, range, help);
}

constexpr drawbar_option integer(const char* name, const char* default_json, const char* range, const char* help) {
  return option(name, DRAWBAR_OPTION_INTEGER, default_json, range, help);
}

constexpr drawbar_option flag(const char* name, bool on, const char* help) {
  return option(name, DRAWBAR_OPTION_BOOL, on ? "true" : "false", any_value, help);
}

// Concatenates two option tables, for plugins that share options.
template <class T, size_t N, size_t M>
constexpr std::array<T, N + M> join(const std::array<T, N>& first, const std::array<T, M>& second) {
  std::array<T, N + M> both{};
  std::ranges::copy(second, std::ranges::copy(first, both.begin()).out);
  return both;
}

// Option values by name. It borrows them, so copy what must outlast the call.
class Options {
 public:
  explicit Options(const drawbar_value* const* values) : values_(values) {}

  bool is_set(std::string_view name) const { return find(name).is_set != 0; }
  double number(std::string_view name) const { return find(name).number; }
  double number_or(std::string_view name, double other) const { return is_set(name) ? number(name) : other; }
  int64_t integer(std::string_view name) const { return static_cast<int64_t>(number(name)); }
  bool flag(std::string_view name) const { return number(name) != 0; }
  std::string_view text(std::string_view name) const { return find(name).text; }
  std::span<const double> numbers(std::string_view name) const {
    const drawbar_value& value = find(name);
    return {value.numbers, static_cast<size_t>(value.count)};
  }

 private:
  const drawbar_value& find(std::string_view name) const {
    for (const auto* value = values_; *value != nullptr; ++value) {
      if ((*value)->name == name) return **value;
    }
    throw Error("the plugin reads the option \"" + std::string(name) + "\", which it does not declare");
  }

  const drawbar_value* const* values_;
};

struct Setup {
  const drawbar_host* host;
  Options options;
};

struct About {
  const char* name = nullptr;
  const char* version = nullptr;
  const char* summary = nullptr;
  uint64_t capabilities = 0;
};

// Runs task(index) for each index below `count` on the host's threads. The task must not throw.
template <class Task>
void parallel_for(const drawbar_host& host, size_t count, Task task) {
  host.parallel_for(
      static_cast<int64_t>(count),
      [](void* context, int64_t index) noexcept { (*static_cast<Task*>(context))(static_cast<size_t>(index)); }, &task);
}

namespace detail {

template <const auto& items>
inline constexpr auto null_terminated_pointers = [] {
  std::array<decltype(items.data()), items.size() + 1> pointers{};
  std::ranges::transform(items, pointers.begin(), [](const auto& item) { return &item; });
  return pointers;
}();

template <class Plugin>
Plugin& self(void* instance) {
  return *static_cast<Plugin*>(instance);
}

template <class Plugin>
constexpr drawbar_plugin descriptor(const char* kind, const void* functions) {
  return {
      DRAWBAR_PLUGIN_HEADER,
      .kind = kind,
      .name = Plugin::about.name,
      .version = Plugin::about.version,
      .summary = Plugin::about.summary,
      .capabilities = Plugin::about.capabilities,
      .options = null_terminated_pointers<Plugin::options>.data(),
      .create =
          [](const drawbar_setup* setup, void** instance) {
            return guarded([&] {
              if constexpr (std::is_constructible_v<Plugin, const Setup&>) {
                *instance = new Plugin(Setup{setup->host, Options(setup->options)});
              } else {
                *instance = new Plugin();
              }
            });
          },
      .destroy = [](void* instance) { delete static_cast<Plugin*>(instance); },
      .functions = functions,
      .probe =
          [] {
            return guarded([] {
              if constexpr (requires { Plugin::probe(); }) Plugin::probe();
            });
          },
  };
}

}  // namespace detail
}  // namespace drawbar::sdk

// Defines the plugin's one exported function: DRAWBAR_EXPORT(drawbar::sdk::scheduler<Cosine>).
#define DRAWBAR_EXPORT(...) \
  extern "C" const drawbar_plugin* drawbar_plugin_entry(void) { return &(__VA_ARGS__); }
