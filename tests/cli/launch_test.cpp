#include <unistd.h>

#include <chrono>
#include <csignal>
#include <sstream>

#include "support/check.hpp"
#include "support/scratch.hpp"

namespace drawbar::test::launch_test {
namespace {

// A zombie has ended; only its new parent has yet to collect it.
bool has_ended(const std::string& pid) {
  const std::string stat = read_text("/proc/" + pid + "/stat");
  return stat.empty() || stat == has(") Z ");
}

// An old marker is another program's, which had the same process id.
bool has_left_openmp_marker(const std::string& pid) {
  std::error_code missing;
  const auto written = std::filesystem::last_write_time(
      "/dev/shm/__KMP_REGISTERED_LIB_" + pid + "_" + std::to_string(getuid()), missing);
  return !missing && std::filesystem::file_time_type::clock::now() - written < std::chrono::minutes(1);
}

// Checks that the process of each line "pid N" in the output exits.
void check_all_end(const std::string& output, int expected) {
  CHECK(count_of("pid ", output) == expected);
  std::istringstream words(output);
  for (std::string label, pid; words >> label >> pid;) {
    CHECK(eventually([&] { return has_ended(pid); }));
    CHECK_FALSE(has_left_openmp_marker(pid));
  }
}

TEST_CASE("the launcher runs a program once on each rank, with its arguments untouched") {
  const Scratch scratch;
  const Result result = scratch.run("drawbar launch --ranks 3 -- user_program");
  CHECK(result.status == 0);
  for (const char* line : {"rank 0 of 3", "rank 1 of 3", "rank 2 of 3"}) CHECK(count_of(line, result.out) == 1);
  CHECK(scratch.run("drawbar launch --ranks 1 -- printf '<%s>' '[1,2]' '' --ranks -- 'a b' train --help").out ==
        "<[1,2]><><--ranks><--><a b><train><--help>");
  CHECK(scratch.run("user_program").out == "rank 0 of 1\n");
}

TEST_CASE("the launcher prints the first failure once, and ends all ranks") {
  struct Case {
    const char* command;
    int status;
    const char* cause;
  };
  const Scratch scratch;
  for (const Case& c : {Case{"user_program throw", 1, "rank 1: the dataset caught fire"},
                        Case{"user_program die-in-backward", 137, "rank 1 died: Killed"},
                        Case{"user_program leave", 1, "but that rank has ended"},
                        Case{"user_program leave-at-start", 1, "rank 1 exited without joining"},
                        Case{"user_program bad-config", 2, "\"gradient_clipping\" is \"high\""},
                        Case{"sh -c '[ $RANK = 1 ] && exit 7; sleep 600'", 7, "rank 1 exited with status 7"},
                        Case{"no-such-program", 2, "cannot run \"no-such-program\""}}) {
    const Result result = scratch.run(std::string("drawbar launch --ranks 2 -- ") + c.command);
    CAPTURE(result.err);
    CHECK(result.status == c.status);
    CHECK(result.err == has(c.cause));
    CHECK(count_of("\n", result.err) - count_of("note: ", result.err) == 1);
  }
}

TEST_CASE("no rank outlives an interrupted or killed launcher, even behind a wrapper") {
  for (const int signal : {SIGINT, SIGTERM, SIGKILL}) {
    const Scratch scratch;
    const pid_t launcher = scratch.start("exec drawbar launch --ranks 2 -- sh -c 'user_program wait; true'");
    CHECK(eventually([&] { return count_of("\n", scratch.output_so_far()) == 2; }));
    kill(launcher, signal);
    const Result result = scratch.finish(launcher);
    CHECK(result.status == (signal == SIGKILL ? -SIGKILL : 128 + signal));
    check_all_end(result.out, 2);
  }
}

TEST_CASE("the launcher leaves alone a child process that it only inherited") {
  const Scratch scratch;
  scratch.run(
      "(while [ ! -e go ] && [ -e .out ]; do sleep 0.1; done; echo alive > proof) & exec drawbar launch --ranks 2 -- "
      "true");
  scratch.write("go", "");
  CHECK(eventually([&] { return read_text(scratch / "proof") == "alive\n"; }));
}

TEST_CASE("the launcher also ends the processes that a rank leaves running") {
  const Scratch scratch;
  check_all_end(scratch.run("drawbar launch --ranks 2 -- sh -c 'sleep 600 & echo pid $!'").out, 2);
}

}  // namespace
}  // namespace drawbar::test::launch_test
