#include "plugins/classes.hpp"

#include <deque>
#include <mutex>

#include "drawbar/error.hpp"
#include "drawbar/packages.hpp"

namespace drawbar {
namespace {

// An option table with the texts that it points to.
struct ClassTable {
  OptimizerClass described;
  std::deque<drawbar_option> options{};
  std::vector<const drawbar_option*> pointers{};
};

struct Registry {
  std::mutex mutex;
  Packages packages;
  std::deque<ClassTable> tables;  // like a plugin's descriptor, each lasts as long as the process
};

Registry& registry() {
  static Registry one;
  return one;
}

const char* text_or_null(const std::optional<std::string>& text) { return text ? text->c_str() : nullptr; }

}  // namespace

void set_packages(Packages packages) {
  const std::scoped_lock lock(registry().mutex);
  registry().packages = std::move(packages);
}

Packages packages() {
  const std::scoped_lock lock(registry().mutex);
  return registry().packages;
}

host::Plugin plugins::describe_class(const std::string& reference) {
  static const std::map<std::string, int32_t> types{
      {"number", DRAWBAR_OPTION_NUMBER}, {"integer", DRAWBAR_OPTION_INTEGER}, {"bool", DRAWBAR_OPTION_BOOL},
      {"text", DRAWBAR_OPTION_TEXT},     {"pair", DRAWBAR_OPTION_PAIR},       {"numbers", DRAWBAR_OPTION_NUMBERS}};
  const Packages installed = packages();
  if (!installed.describe_class) throw InputError(reference + ": a class can be imported only in Python");
  OptimizerClass described = installed.describe_class(reference);

  const std::scoped_lock lock(registry().mutex);
  ClassTable& table = registry().tables.emplace_back(std::move(described));
  for (const ClassOption& option : table.described.options) {
    table.pointers.push_back(&table.options.emplace_back(sizeof(drawbar_option), option.name.c_str(),
                                                         types.at(option.type), text_or_null(option.default_json),
                                                         text_or_null(option.range), option.help.c_str()));
  }
  table.pointers.push_back(nullptr);
  drawbar_plugin descriptor{};
  descriptor.kind = "optimizer";
  descriptor.name = table.described.name.c_str();
  descriptor.version = table.described.version.c_str();
  descriptor.summary = table.described.summary.c_str();
  descriptor.options = table.pointers.data();
  return {descriptor, reference};
}

}  // namespace drawbar
