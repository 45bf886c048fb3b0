// What the GPU tests need to know of the machine, or of the simulated GPU.
#pragma once

#include <dlfcn.h>

#include "drawbar/machine.hpp"
#include "support/check.hpp"
#include "support/scratch.hpp"

namespace drawbar::test {

inline int gpus() {
  count_gpus_before_fork();
  return gpu_count();
}

// These hooks of the simulated GPU are null on a real one.
inline auto* const host_waits = reinterpret_cast<long (*)()>(dlsym(RTLD_DEFAULT, "simulated_gpu_host_waits"));

inline auto* const nccl_launches =
    reinterpret_cast<void (*)(std::vector<long>&)>(dlsym(RTLD_DEFAULT, "simulated_gpu_copy_launches"));
inline auto* const peak_bytes = reinterpret_cast<long (*)()>(dlsym(RTLD_DEFAULT, "simulated_gpu_take_peak_bytes"));

// A folder for plugin_paths. On the simulated GPU, it has the plugins whose kernels run on the CPU.
inline std::string kernel_folder() {
  return build_folder() / (host_waits != nullptr ? "simulated_gpu/plugins" : "lib/drawbar");
}

// Returns the transports that two ranks can use. With shm, GPU buffers are staged through host memory.
inline std::vector<std::string> transports() {
  return gpus() >= 2 ? std::vector<std::string>{"shm", "nccl"} : std::vector<std::string>{"shm"};
}

}  // namespace drawbar::test
