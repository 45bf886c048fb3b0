// A loaded plugin: its descriptor, its options and its function table.
#pragma once

#include <drawbar/abi/plugin.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <string>
#include <vector>

namespace drawbar::host {

// Copies a struct that starts with its own size. Fields that the plugin's SDK did not have yet are zero.
template <class Struct>
Struct read_sized(const void* source) {
  Struct value{};
  std::memcpy(&value, source, std::min(*static_cast<const size_t*>(source), sizeof(Struct)));
  return value;
}

// Copies each struct of a null-terminated list in that way. The list itself may be null.
template <class Struct>
std::vector<Struct> read_list(const Struct* const* list) {
  std::vector<Struct> items;
  for (; list != nullptr && *list != nullptr; ++list) items.push_back(read_sized<Struct>(*list));
  return items;
}

class Plugin {
 public:
  Plugin() = default;
  Plugin(const drawbar_plugin& descriptor, std::filesystem::path file)
      : file_(std::move(file)), descriptor_(descriptor), options_(read_list(descriptor.options)) {}

  // Returns a plugin that is compiled into the library, and so has no file.
  static Plugin built_in(const drawbar_plugin& descriptor) { return {descriptor, {}}; }

  const std::filesystem::path& file() const { return file_; }
  const drawbar_plugin& descriptor() const { return descriptor_; }
  std::string kind() const { return descriptor_.kind; }
  std::string name() const { return descriptor_.name; }
  bool can(uint64_t capability) const { return (descriptor_.capabilities & capability) != 0; }
  const std::vector<drawbar_option>& options() const { return options_; }

  template <class Table>
  Table table() const {
    return read_sized<Table>(descriptor_.functions);
  }

 private:
  std::filesystem::path file_;
  drawbar_plugin descriptor_{};
  std::vector<drawbar_option> options_;
};

}  // namespace drawbar::host
