// Tests the plugin's probe with the real CUDA runtime, whether or not this machine has a GPU.
#include <cuda_runtime_api.h>

#include "ranks.hpp"
#include "transport.hpp"

namespace drawbar::test {
namespace {

TEST_CASE("without a driver or a GPU, the nccl plugin's probe says why, and an instance can still be created") {
  CHECK_NOTHROW(Transport());
  int driver_version = 0;
  int gpus = 0;
  CHECK(cudaDriverGetVersion(&driver_version) == cudaSuccess);
  const bool has_gpu = cudaGetDeviceCount(&gpus) == cudaSuccess && gpus > 0;

  const drawbar_status status = nccl_plugin().probe();
  const std::string reason = status.message;
  CHECK_MESSAGE((status.code == DRAWBAR_SUCCESS) == has_gpu, reason);
  if (driver_version == 0) CHECK(reason.starts_with("this machine has no NVIDIA driver"));
}

}  // namespace
}  // namespace drawbar::test
