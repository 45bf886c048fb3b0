#include "support/runs.hpp"

namespace drawbar::test::kit_test {
namespace {

// python/wheel_test.py runs the commands of docs/plugins.md, which need pip.
TEST_CASE("new scheduler, precision, sharding and communication plugins build without C++, and train together") {
  const Scratch scratch;
  write_tiny_job(scratch);
  std::string arguments = "--model tiny --data text.txt --steps 30 --set 'plugin_paths=[";
  std::string choices;
  for (const std::string kind : {"scheduler", "precision", "sharding", "communication"}) {
    const std::string folder = "'my " + kind + "'";
    const Result result = scratch.run("drawbar new-plugin " + kind + " mine " + folder + " && cd " + folder +
                                      " && CXX=false cmake -B build && cmake --build build");
    REQUIRE_MESSAGE(result.status == 0, result.out, result.err);
    arguments += "\"my " + kind + "/build\",";
    choices += " --set " + kind + ".type=mine";
  }
  const Metrics metrics = train(scratch, arguments + "]'" + choices);
  CHECK(metrics[0]["loss_scale"] == 1024);
  CHECK(metrics[0]["lr"].get<double>() == near(1e-4, 1e-12));
  CHECK(metrics.back()["val_loss"] < metrics[0]["loss"].get<double>() - 0.3);
  CHECK(count_of(" mine", read_text(scratch / ".err")) == 4);
}

TEST_CASE("new-plugin refuses bad names, and overwrites nothing") {
  const Scratch scratch;
  scratch.write("taken/mine.c", "my work");
  scratch.write("project/pyproject.toml", "my work");
  for (const std::string arguments :
       {"optimizer mine taken", "toaster mine x", "optimizer 'a\")' x", "optimizer ../up x", "optimizer adamw x",
        "scheduler mine x --python", "optimizer mine x --python --cuda", "optimizer mine project --python"}) {
    CHECK_MESSAGE(scratch.run("drawbar new-plugin " + arguments).status == 2, arguments);
  }
  CHECK(read_text(scratch / "taken/mine.c") == "my work");
  CHECK(read_text(scratch / "project/pyproject.toml") == "my work");
  CHECK_FALSE(std::filesystem::exists(scratch / "x"));
}

}  // namespace
}  // namespace drawbar::test::kit_test
