#pragma once

#include <string>

namespace drawbar {

// This process's rank and the world size, from the launcher's environment variables. Without those, it is rank 0 of 1.
int rank();
int world_size();

// Overrides the environment variables, for a program that gets its rank elsewhere, such as from torch.distributed.
// `job` must be the same on all ranks of this host, and differ from that of any other running job.
void set_placement(int rank, int size, int local_rank, int local_size, const std::string& job);

}  // namespace drawbar
