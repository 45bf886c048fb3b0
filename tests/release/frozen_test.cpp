// What the first release gave its users. A failure here is a broken promise: fix the product, not tests/frozen.
#include "drawbar/util/checksum.hpp"
#include "support/runs.hpp"

namespace drawbar::test::frozen_test {
namespace {

TEST_CASE("the files in tests/frozen have not changed") {
  const auto checksum_of = [](const std::string& folders) {
    const std::string command = "find " + folders + " -type f | LC_ALL=C sort | xargs cat";
    return util::Checksum().add(Scratch().run("cd '" + source_folder().string() + "/tests' && " + command).out).text();
  };
  CHECK(checksum_of("frozen/program.cpp frozen/sdk-1.0 fixtures/checkpoint-1 fixtures/run-1") == "de9fe055b74a6a0a");
  CHECK(checksum_of("frozen/sdk-1.1") == "7c5bd2340f54c488");
  CHECK(checksum_of("fixtures/checkpoint-2") == "10aa73cac82d14cf");
  CHECK(checksum_of("fixtures/python-1") == "7370c5a15c1d6595");
}

TEST_CASE("a program written against the first release runs on two ranks") {
  const Result result = Scratch().run("drawbar launch --ranks 2 -- frozen_program");
  CHECK_MESSAGE(result.status == 0, result.err);
  CHECK(result.out == "all as promised\n");
}

// The fixture is 60 steps of the command below, on 2 ranks. The expected losses are from resuming it with that release.
TEST_CASE("a run that the first release saved is exported, sampled and resumed") {
  const Scratch scratch;
  std::filesystem::copy(source_folder() / "tests/fixtures/run-1", scratch / "run",
                        std::filesystem::copy_options::recursive);
  scratch.write("text.txt", counting_text(2000));
  REQUIRE(scratch.run("drawbar export run model").status == 0);
  CHECK(scratch.run("drawbar sample model --prompt 'then 17.\n17' --temperature 0 --tokens 2").out ==
        "then 17.\n17 sheep,\n");
  const Metrics metrics = train(scratch,
                                "--model model --data text.txt --out run --resume --steps 62 --lr 0.05 --ranks 1 "
                                "--set bf16.enabled=false --set scheduler.type=constant");
  REQUIRE(metrics.size() == 2);
  CHECK(metrics[0]["loss"].get<double>() == near(0.714325, 1e-4));
  CHECK(metrics[1]["loss"].get<double>() == near(0.795415, 1e-4));
}

}  // namespace
}  // namespace drawbar::test::frozen_test
