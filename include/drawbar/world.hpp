#pragma once

#include <string>

namespace drawbar {

// This process's place among the ranks, from the launcher's variables. Started alone, it is rank 0 of 1.
int rank();
int world_size();

// For a program that knows its place in another way, as from torch.distributed. From now on the variables do not count.
// The local two are among the ranks of this host. `job` is the same on those, and differs from any other running job's.
void set_placement(int rank, int size, int local_rank, int local_size, const std::string& job);

}  // namespace drawbar
