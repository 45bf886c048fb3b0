#include <fstream>
#include <regex>

#include "support/runs.hpp"

namespace drawbar::test::timing_test {
namespace {

constexpr std::array phases{"data and forward", "backward", "norm", "optimizer", "weights"};

TEST_CASE("the trace has each rank's phases without gaps, and the breakdown is their mean") {
  const Scratch scratch;
  write_tiny_job(scratch);
  const Result result = scratch.run(
      "touch t.json && ln -s t.json link && drawbar train --model tiny --data text.txt --steps 5 --trace link --set "
      "wall_clock_breakdown=true "
      "--set steps_per_print=2");
  REQUIRE_MESSAGE(result.status == 0, result.err);
  CHECK(count_of("ms a step: ", result.err) == 3);

  std::map<int, std::vector<nlohmann::json>> phases_by_rank;
  std::set<std::string> spans;
  const auto trace = nlohmann::json::parse(std::ifstream(scratch / "t.json"));
  for (const nlohmann::json& event : trace["traceEvents"]) {
    if (event.value("cat", "") == "phase") phases_by_rank[event["pid"]].push_back(event);
    if (event.value("cat", "") == "span") spans.insert(event["name"]);
  }
  CHECK(spans.contains("communication"));
  CHECK(spans.contains("attention backward"));
  for (const int rank : {0, 1}) {
    const std::vector<nlohmann::json>& own = phases_by_rank[rank];
    REQUIRE(own.size() == (5 * phases.size()) + 2);
    CHECK(own.back()["name"] == "evaluation");
    for (size_t i = 1; i + 1 < own.size(); ++i) {
      CHECK(own[i]["name"] == phases.at(i % phases.size()));
      CHECK(own[i]["ts"] == own[i - 1]["ts"].get<int64_t>() + own[i - 1]["dur"].get<int64_t>());
    }
  }
  std::smatch printed;
  REQUIRE(std::regex_search(result.err, printed, std::regex("step 4, ms a step: [^,]*, backward ([0-9.]+)")));
  const double mean = (phases_by_rank[0][11]["dur"].get<double>() + phases_by_rank[0][16]["dur"].get<double>()) / 2000;
  CHECK(std::abs(std::stod(printed[1]) - mean) < 0.007);
}

TEST_CASE("a --trace file that is not writable, or would overwrite an input, is refused before the run") {
  const Scratch scratch;
  write_tiny_job(scratch);
  for (const std::string file : {"text.txt", "no/t.json", "tiny", "./m.jsonl"}) {
    const Result result = scratch.run("drawbar train --model tiny --data text.txt --metrics m.jsonl --trace " + file);
    CHECK(result.status == 2);
    CHECK(result.err == has(file + ": --trace "));
  }
}

}  // namespace
}  // namespace drawbar::test::timing_test
