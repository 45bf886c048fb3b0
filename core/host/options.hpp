// The values of a plugin's options, in C++ and as the ABI passes them.
#pragma once

#include <drawbar/abi/plugin.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

namespace drawbar::host {

struct Option {
  std::string name;
  bool is_set = false;
  double number = 0;
  std::string text;
  std::vector<double> numbers;
};

// There is one Option for each entry of a plugin's option table, in the table's order.
using Options = std::vector<Option>;

// Returns null if the plugin declares no such option.
template <class MaybeConstOptions>
auto* find_option(MaybeConstOptions& options, std::string_view name) {
  const auto found = std::ranges::find(options, name, &Option::name);
  return found != options.end() ? &*found : nullptr;
}

// Options in the form that the ABI passes. The view borrows `options`.
class OptionView {
 public:
  explicit OptionView(const Options& options) {
    values_.reserve(options.size());
    for (const Option& option : options) {
      values_.push_back({sizeof(drawbar_value), option.name.c_str(), option.is_set ? 1 : 0, option.number,
                         option.text.c_str(), option.numbers.data(), std::ssize(option.numbers)});
      pointers_.push_back(&values_.back());
    }
    pointers_.push_back(nullptr);
  }
  OptionView(OptionView&&) = delete;

  const drawbar_value* const* get() const { return pointers_.data(); }

 private:
  std::vector<drawbar_value> values_;
  std::vector<const drawbar_value*> pointers_;
};

}  // namespace drawbar::host
