#include "machine/gpus.hpp"

#include <ATen/Context.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "drawbar/error.hpp"
#include "os/environment.hpp"

namespace drawbar {
namespace {

std::optional<int> counted_gpus;
std::optional<bool> is_gpu_own;
std::atomic<c10::DeviceIndex> taken_gpu = -1;

bool has_cuda() { return at::detail::getCUDAHooks().isBuilt(); }

}  // namespace

int gpu_count() {
  if (!has_cuda()) return 0;
  return counted_gpus ? *counted_gpus : at::detail::getCUDAHooks().deviceCount();
}

void set_has_own_gpu(bool is_own) { is_gpu_own = is_own; }

bool has_own_gpu() {
  if (is_gpu_own) return *is_gpu_own;
  const auto has_any = [](std::initializer_list<const char*> names) {
    return std::ranges::any_of(names, [](const char* name) { return os::variable(name).has_value(); });
  };
  if (gpu_count() != 1 || os::placement().local_size == 1) return gpu_count() >= os::placement().local_size;
  return has_any({"SLURM_PROCID", "KUBERNETES_SERVICE_HOST", "CUDA_VISIBLE_DEVICES"}) &&
         !has_any({"DRAWBAR_JOB", "TORCHELASTIC_RUN_ID", "CROSS_RANK"});
}

void count_gpus_before_fork() {
  if (!has_cuda() || counted_gpus) return;
  const pid_t child = fork();
  if (child == 0) _exit(gpu_count());
  int status = 0;
  if (child < 0 || waitpid(child, &status, 0) < 0 || !WIFEXITED(status))
    throw Error("cannot count the GPUs; set \"device\" to \"cpu\", or mend the driver");
  counted_gpus = WEXITSTATUS(status);
}

namespace machine {

void require_gpu(const std::string& request) {
  if (gpu_count() > 0) return;
  const char* reason = has_cuda()
                           ? "CUDA finds no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"
                           : "this LibTorch has no CUDA; build with DRAWBAR_LIBTORCH=cuda, or against a torch wheel";
  throw InputError(request + ", but " + reason + ", or use the device \"cpu\"");
}

at::Device take_gpu(bool is_chosen) {
  at::globalContext().lazyInitDevice(at::kCUDA);
  const c10::impl::VirtualGuardImpl devices(at::kCUDA);
  at::Device gpu = devices.getDevice();
  if (!is_chosen && gpu.index() == 0)
    gpu.set_index(static_cast<c10::DeviceIndex>(os::placement().local_rank % gpu_count()));
  devices.setDevice(gpu);
  taken_gpu = gpu.index();
  return gpu;
}

at::Device rank_device() { return taken_gpu < 0 ? at::Device(at::kCPU) : at::Device(at::kCUDA, taken_gpu); }

}  // namespace machine
}  // namespace drawbar
