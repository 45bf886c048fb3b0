// Times an fp32 all-reduce of the program's own memory, by the plugin shm and by MPI itself. Run it on several ranks.
#include <mpi.h>

#include "bench/timing.hpp"
#include "config/settings.hpp"
#include "host/communicator.hpp"

// NOLINTNEXTLINE(bugprone-exception-escape): the launcher reports it
int main() {
  using namespace drawbar;
  MPI_Init(nullptr, nullptr);
  const host::Communicator shm(config::resolve_host_transport());
  const auto measure = [&](const char* size, int count) {
    std::vector<float> values(static_cast<size_t>(count));
    const int calls = std::clamp((1 << 24) / count, 1, 2000);
    const auto time = [&](const std::string& name, const auto& all_reduce) {
      const double seconds = bench::median_seconds([&] {
        for (int call = 0; call < calls; ++call) all_reduce();
      });
      bench::report(name + " at " + size + ", us", 1e6 * seconds / calls);
    };
    const drawbar_buffer buffer{values.data(), count, DRAWBAR_FP32, {DRAWBAR_CPU, 0}};
    time("shm", [&] { shm.run(host::collective(DRAWBAR_ALL_REDUCE, "values", buffer, buffer)); });
    time("MPI", [&] { MPI_Allreduce(MPI_IN_PLACE, values.data(), count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); });
  };
  measure("64 B", 16);
  measure("1 MiB", 1 << 18);
  measure("64 MiB", 1 << 24);
  MPI_Finalize();
}
