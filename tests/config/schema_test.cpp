#include "config/settings.hpp"
#include "support/runs.hpp"

namespace drawbar::test::schema_test {
namespace {

using nlohmann::json;

void collect_paths(const json& block, const std::string& prefix, std::vector<std::string>& paths) {
  const json properties = block.value("properties", json::object());
  for (const auto& [key, child] : properties.items()) {
    paths.push_back(prefix + key);
    collect_paths(child, prefix + key + ".", paths);
  }
}

TEST_CASE("the schema has each key's values and default, also those of plugins") {
  const json keys = json::parse(Scratch().run("drawbar schema").out)["properties"];
  CHECK(keys["zero_optimization"]["properties"]["stage"]["anyOf"][0] ==
        json{{"type", "integer"}, {"minimum", 0}, {"maximum", 3}});
  CHECK(keys["zero_optimization"]["additionalProperties"] == false);
  CHECK(keys["fp16"]["properties"]["initial_scale_power"]["default"] == 16);
  CHECK(keys["moe"]["properties"].contains("ep_size"));
  const json& choices = keys["optimizer"]["allOf"];
  const auto adam = std::ranges::find_if(choices, [](const json& one) { return one["if"].dump() == has("AdamW"); });
  CHECK((*adam)["then"]["properties"]["params"]["properties"]["betas"]["anyOf"][0]["items"] ==
        json{{"type", "number"}, {"minimum", 0}, {"exclusiveMaximum", 1}});
}

TEST_CASE("the config reader knows every key of the schema") {
  std::vector<std::string> paths;
  collect_paths(json::parse(Scratch().run("drawbar schema").out), "", paths);
  REQUIRE(paths.size() > 200);
  for (const std::string& path : paths) {
    Config config = Config::parse("{train_batch_size: 1, optimizer: {type: 'Adam'}}");
    if (!config.has(path)) config.set(path, "auto");
    const std::string message = message_of<InputError>([&] { config::resolve(config, 1, true); });
    CHECK_MESSAGE(message.find("unknown key") == std::string::npos, message);
  }
}

// A build may lack some of the plugins.
TEST_CASE("docs/reference.md is up to date with the tables of keys and plugin options") {
  const std::string page = read_text(source_folder() / "docs/reference.md");
  std::istringstream lines(Scratch().run("drawbar schema --markdown").out);
  REQUIRE(lines.str().size() > page.size() * 9 / 10);
  for (std::string line; std::getline(lines, line);) CHECK_MESSAGE(count_of(line + "\n", page) > 0, line);
}

}  // namespace
}  // namespace drawbar::test::schema_test
