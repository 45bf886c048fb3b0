#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <unistd.h>

#include "drawbar/world.hpp"
#include "os/environment.hpp"
#include "support/models.hpp"
#include "support/runs.hpp"

namespace drawbar::test::hosts_test {
namespace {

constexpr const char* adam = "optimizer: {type: 'Adam'}";

Config over(const std::string& transport) { return config_with(0, adam).set("communication.type", transport); }

TEST_CASE("the CPU quota is the lowest of a cgroup and its ancestors, in cgroup v1 and v2") {
  const Scratch scratch;
  const auto quota_of = [&](const std::string& memberships) {
    std::istringstream lines(memberships);
    return os::cpu_quota(scratch.path(), lines).value_or(0);
  };
  scratch.write("job/cpu.max", "250000 100000\n");
  scratch.write("job/step/cpu.max", "max 100000\n");
  scratch.write("cpu,cpuacct/cpu.cfs_quota_us", "50000\n");
  scratch.write("cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  CHECK(quota_of("0::/job/step\n") == 3);
  CHECK(quota_of("0::/other\n") == 0);
  CHECK(quota_of("5:cpuset:/job\n4:cpu,cpuacct:/docker/abc\n") == 1);
}

TEST_CASE("a process reads its rank and world size from each launcher's environment variables") {
  const auto place_from = [](const std::map<std::string, std::string>& variables) {
    for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
    const os::Placement place = os::placement();
    for (const auto& [name, value] : variables) unsetenv(name.c_str());
    return std::vector{place.rank, place.size, place.local_rank, place.local_size, place.is_launched ? 1 : 0};
  };
  CHECK(place_from({{"RANK", "5"}, {"WORLD_SIZE", "8"}, {"LOCAL_RANK", "1"}, {"LOCAL_SIZE", "4"}}) ==
        std::vector{5, 8, 1, 4, 1});
  CHECK(place_from({{"RANK", "1"}, {"WORLD_SIZE", "2"}, {"LOCAL_SIZE", "4"}}) == std::vector{1, 2, 1, 2, 1});
  CHECK(place_from({{"OMPI_COMM_WORLD_RANK", "2"},
                    {"OMPI_COMM_WORLD_SIZE", "3"},
                    {"OMPI_COMM_WORLD_LOCAL_RANK", "0"},
                    {"OMPI_COMM_WORLD_LOCAL_SIZE", "1"}}) == std::vector{2, 3, 0, 1, 1});
  CHECK(place_from({{"SLURM_PROCID", "9"},
                    {"SLURM_STEP_NUM_TASKS", "11"},
                    {"SLURM_LOCALID", "1"},
                    {"SLURM_NODEID", "2"},
                    {"SLURM_STEP_TASKS_PER_NODE", "4(x2),3"},
                    {"PMI_RANK", "9"},
                    {"PMI_SIZE", "11"}}) == std::vector{9, 11, 1, 3, 1});
  // The process of a Slurm batch script is not a rank.
  CHECK(place_from({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}}) == std::vector{0, 1, 0, 1, 0});
}

TEST_CASE("under mpiexec, one host uses shm and two use mpi, and both match drawbar launch" *
          doctest::skip(!has_mpi())) {
  const Scratch scratch;
  write_tiny_job(scratch);
  const std::string job = "--model tiny --data text.txt --steps 5 --set bf16.enabled=false" + at_stage(3);
  const Metrics expected = train(scratch, job + "--ranks 4");
  for (const auto& [launcher, transport] :
       {std::pair{"mpiexec -launcher fork -localhost 127.0.0.1 -n 4", "shm"},
        {"mpiexec -launcher fork -localhost 127.0.0.1 -hosts 127.0.0.1:2,127.0.0.2:2", "mpi"}}) {
    const Result result = scratch.run(launcher + (" drawbar train --metrics m.jsonl " + job));
    REQUIRE_MESSAGE(result.status == 0, result.out, result.err);
    CHECK(result.err == has(std::string("communication ") + transport));
    check_same_course(read_metrics(scratch / "m.jsonl"), expected, 1e-12);
  }
}

TEST_CASE("an MPI world size that differs from the launcher's is refused" * doctest::skip(!has_mpi())) {
  const Result result = Scratch().run("RANK=0 WORLD_SIZE=2 drawbar train --set communication.type=mpi");
  CHECK(result.status == 2);
  CHECK(result.err == has("MPI says rank 0 of 1, but the launcher says 0 of 2"));
}

TEST_CASE("with shm and with mpi, errors name a stalled rank, a mismatched collective and a differing config") {
  for (const std::string transport : {"shm", "mpi"}) {
    if (transport == "mpi" && !has_mpi()) continue;
    CAPTURE(transport);
    const auto failure = [&](const std::function<void(const Engine&)>& work, const char* timeout = "100",
                             const char* clipping = "1") {
      return outcome_on_ranks(
                 2,
                 [&] {
                   work(Engine(make_parameters({{3}}), over(transport)
                                                           .set("communication.params.timeout_s", timeout)
                                                           .set("gradient_clipping", rank() == 1 ? clipping : "1")));
                 })
          .message;
    };
    CHECK(failure([](const Engine& engine) { rank() == 1 ? void(pause()) : engine.world().barrier("lunch"); }, "10") ==
          has("rank 0 waited for rank 1 in barrier \"lunch\" until the timeout"));
    CHECK(failure([](const Engine& engine) {
            rank() == 1 ? engine.world().all_reduce(at::ones({2})) : engine.world().barrier("lunch");
          }) == has("rank 0 is in barrier \"lunch\""));
    CHECK(failure([](const Engine& engine) { engine.world().barrier(); }, "100", "2") ==
          has("\"gradient_clipping\" is 2.0 on rank 1 and 1.0 on rank 0"));
  }
}

TEST_CASE("with shm and with mpi, no rank holds shared memory that would outlast a kill") {
  for (const std::string transport : {"shm", has_mpi() ? "mpi" : "shm"}) {
    on_ranks(2, [&] {
      const Engine engine(make_parameters({{3}}), over(transport));
      std::istringstream mappings(read_text("/proc/self/maps"));
      for (std::string line; std::getline(mappings, line);)
        CHECK_MESSAGE((line != has("/dev/shm/") || line == has("(deleted)")), line);
    });
  }
}

TEST_CASE("mpi moves and sums more than 2^31 elements" * doctest::skip(!has_mpi())) {
  on_ranks(2, [] {
    const Engine engine(make_parameters({{3}}), over("mpi"));
    const at::Tensor data = at::empty({(int64_t{1} << 31) + 5}, at::kByte).fill_(rank() + 1);
    data[-1] = 10 * rank();
    engine.world().broadcast(data, 1);
    engine.world().all_reduce(data);
    CHECK(data[-1].item<int>() == 20);
    CHECK(data.slice(0, 0, -1).min().item<int>() == 4);
    CHECK(data.slice(0, 0, -1).max().item<int>() == 4);
  });
}

}  // namespace
}  // namespace drawbar::test::hosts_test
