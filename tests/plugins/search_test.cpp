#include "plugins/search.hpp"

#include "drawbar/error.hpp"
#include "support/check.hpp"
#include "support/scratch.hpp"

namespace drawbar::test::search_test {
namespace {

namespace fs = std::filesystem;

std::string shipped(const std::string& file) { return read_text(build_folder() / "lib/drawbar" / file); }

TEST_CASE("a missing plugin's error says what was wanted, where it looked and what it found") {
  const Scratch scratch;
  fs::copy(build_folder() / "lib", scratch / "lib", fs::copy_options::recursive);
  fs::remove(scratch / "lib/drawbar/sharding_zero2.so");
  scratch.write("c.json", "{train_batch_size: 1,\nzero_optimization: {stage: 2}}");
  // Plugins are looked for beside the library, so the copy is made the one in use.
  const Result result = scratch.run("LD_PRELOAD=$PWD/lib/libdrawbar.so drawbar check c.json");
  CHECK(result.status == 2);
  CHECK(result.err == has("c.json:2: \"zero_optimization.stage\": there is no sharding plugin \"zero2\""));
  CHECK(result.err == has("in " + fs::canonical(scratch / "lib/drawbar").string()));
  CHECK(result.err == has("sharding plugins: ddp, zero1"));
}

TEST_CASE("plugins are searched in plugin_paths, then in DRAWBAR_PLUGIN_PATH, and never in the working directory") {
  const Scratch scratch;
  const fs::path first = scratch.write("a/scheduler_step.so", shipped("scheduler_step.so"));
  const fs::path second = scratch.write("b/scheduler_step.so", shipped("scheduler_step.so"));
  on_ranks(1, [&] {
    fs::current_path(scratch / "a");
    setenv("DRAWBAR_PLUGIN_PATH", "::", 1);
    CHECK(plugins::Search().load("scheduler", "step").file() == build_folder() / "lib/drawbar/scheduler_step.so");
    setenv("DRAWBAR_PLUGIN_PATH", (scratch / "b").c_str(), 1);
    CHECK(plugins::Search().load("scheduler", "step").file() == second);
    CHECK(plugins::Search({scratch / "a"}).load("scheduler", "step").file() == first);
  });
}

TEST_CASE("a broken plugin file is refused with the reason, and is not skipped for a later one") {
  const Scratch scratch;
  const auto refusal = [&](const std::string& content) {
    fs::remove(scratch / "scheduler_cosine.so");
    scratch.write("scheduler_cosine.so", content);
    return message_of<InputError>([&] { plugins::Search({scratch.path()}).load("scheduler", "cosine"); });
  };
  const std::string other = shipped("precision_fp32.so");
  CHECK(refusal("hello") == has("scheduler_cosine.so: it is no Drawbar plugin"));
  CHECK(refusal(other.substr(0, other.size() / 3)) == has("it is cut short"));
  CHECK(refusal(read_text(build_folder() / "lib/libdrawbar.so")) == has("does not export drawbar_plugin_entry"));
  CHECK(refusal(other) == has("it holds the precision plugin \"fp32\""));
}

TEST_CASE("a plugin's name cannot lead outside the plugin folders") {
  const Scratch scratch;
  scratch.write("scheduler_x/keep", "");
  scratch.write("step.so", shipped("scheduler_step.so"));
  CHECK(message_of<InputError>([&] { plugins::Search({scratch.path()}).load("scheduler", "x/../step"); }) ==
        has("there is no scheduler plugin"));
}

TEST_CASE("a struct from an older SDK reads with zeros in the newer fields") {
  const drawbar_option full{offsetof(drawbar_option, range), "name", DRAWBAR_OPTION_BOOL, "true", "range", "help"};
  const auto read = host::read_sized<drawbar_option>(&full);
  CHECK(read.default_json == full.default_json);
  CHECK(read.range == nullptr);
}

}  // namespace
}  // namespace drawbar::test::search_test
