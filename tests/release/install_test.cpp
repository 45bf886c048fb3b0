#include "support/runs.hpp"

namespace drawbar::test::install_test {
namespace {

void require_success(const Result& result) { REQUIRE_MESSAGE(result.status == 0, result.out, result.err); }

TEST_CASE("an installed tree that has been moved trains, and builds a plugin and the program of docs/cpp.md") {
  const Scratch scratch;
  require_success(
      scratch.run("cmake --install '" + build_folder().string() + "' --prefix first && mv first 'my tree'"));
  const std::string drawbar = "'my tree/bin/drawbar' ";
  const std::string listing = scratch.run(drawbar + "plugins").out;
  CHECK(count_of("my tree/lib/drawbar/", listing) == count_of(".so\n", scratch.run("drawbar plugins").out));
  CHECK(scratch.run(drawbar + "--version").out == "drawbar " DRAWBAR_VERSION ", plugin ABI 1.2\n");
  require_success(
      scratch.run(drawbar + "train --steps 2 --no-eval && " + drawbar + "new-plugin scheduler mine plugin"));

  const auto build = [&](const std::string& folder) {
    require_success(scratch.run("cd " + folder +
                                " && cmake -B build -DCMAKE_PREFIX_PATH=\"$PWD/../my tree\" && cmake --build build"));
  };
  scratch.write("plugin/CMakeLists.txt", R"(cmake_minimum_required(VERSION 3.24)
      project(mine C)
      find_package(Drawbar 0.1 REQUIRED COMPONENTS sdk)
      drawbar_add_plugin(scheduler mine mine.c)
      add_library(plain OBJECT mine.c)
      target_link_libraries(plain PRIVATE Drawbar::sdk))");
  build("plugin");
  require_success(scratch.run(drawbar + "conform plugin/build/scheduler_mine.so"));

  scratch.write("program/CMakeLists.txt", blocks_of("docs/cpp.md", "cmake"));
  scratch.write("program/main.cpp", blocks_of("docs/cpp.md", "cpp"));
  scratch.write("ds_config.json", blocks_of("docs/cpp.md", "json"));
  build("program");
  const Result result = scratch.run(drawbar + "launch --ranks 2 -- program/build/program");
  REQUIRE_MESSAGE(count_of("loss ", result.out) == 5, result.err);
  CHECK(std::stod(result.out.substr(result.out.rfind(' '))) < 0.2);
}

}  // namespace
}  // namespace drawbar::test::install_test
