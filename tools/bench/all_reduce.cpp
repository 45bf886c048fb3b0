// Times an fp32 all-reduce of the program's own tensor, by ProcessGroup over shm and by MPI. Run it on several ranks.
#include <ATen/ops/zeros.h>
#include <mpi.h>

#include "bench/timing.hpp"
#include "drawbar/engine.hpp"

// NOLINTNEXTLINE(bugprone-exception-escape): the launcher reports it
int main() {
  using namespace drawbar;
  MPI_Init(nullptr, nullptr);
  const Engine engine(NamedTensors{{{"unused", at::zeros({1}).requires_grad_()}}},
                      Config::parse(R"({"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "SGD"}})"));
  const auto measure = [&](const char* size, int count) {
    const at::Tensor values = at::zeros({count});
    const int calls = std::clamp((1 << 24) / count, 1, 2000);
    const auto time = [&](const std::string& name, const auto& all_reduce) {
      const double seconds = bench::median_seconds([&] {
        for (int call = 0; call < calls; ++call) all_reduce();
      });
      bench::report(name + " at " + size + ", us", 1e6 * seconds / calls);
    };
    time("shm", [&] { engine.world().all_reduce(values); });
    time("MPI", [&] { MPI_Allreduce(MPI_IN_PLACE, values.data_ptr(), count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); });
  };
  measure("64 B", 16);
  measure("1 MiB", 1 << 18);
  measure("64 MiB", 1 << 24);
  MPI_Finalize();
}
