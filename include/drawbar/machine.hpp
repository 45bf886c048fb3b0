// The machine that this rank runs on.
#pragma once

namespace drawbar {

// Whether a launcher such as `drawbar launch`, torchrun, mpirun or srun has started this process as a rank.
// Throws InputError under a launcher that has started several processes without telling them their ranks.
bool is_launched();

// The local rank and the number of ranks on this host.
int local_rank();
int local_world_size();

// The number of GPUs that this process can train on. The call initializes CUDA, which a forked child then cannot use.
int gpu_count();

// True if each rank of this host has its own GPU, as NCCL requires. A rank that sees only one GPU is taken to own it
// under Slurm, Kubernetes or CUDA_VISIBLE_DEVICES, unless one launcher has given all ranks the same variables.
bool has_own_gpu();

// Replaces that guess, for a program whose ranks have compared their GPUs.
void set_has_own_gpu(bool is_own);

// Counts the GPUs in a child process, so that this one can still fork its ranks. `gpu_count` reuses the result.
void count_gpus_before_fork();

// Whether bf16 matrix products are faster than fp32 ones on this CPU.
bool cpu_has_fast_bf16();

}  // namespace drawbar
