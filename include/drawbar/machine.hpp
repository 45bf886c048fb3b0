// The machine that this rank runs on.
#pragma once

namespace drawbar {

// Whether a launcher such as `drawbar launch`, torchrun, mpirun or srun has started this process as a rank.
// Throws InputError under a launcher that has started several processes without telling them their ranks.
bool is_launched();

// This rank's place among those of its host, and how many they are.
int local_rank();
int local_world_size();

// The GPUs that this process can train on. Asking starts CUDA's driver, which a forked child then cannot use.
int gpu_count();

// Whether each rank of this host has a GPU to itself, as NCCL needs. A rank that sees only one counts as having its own
// under Slurm or Kubernetes or with CUDA_VISIBLE_DEVICES, unless one launcher has given all ranks the same variables.
bool has_own_gpu();

// For a program that is going to fork its ranks: counts the GPUs in a child process, and `gpu_count` reuses the answer.
void count_gpus_before_fork();

// Whether bf16 matrix products are faster than fp32 ones on this CPU.
bool cpu_has_fast_bf16();

}  // namespace drawbar
