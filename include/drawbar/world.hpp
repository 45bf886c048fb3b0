#pragma once

namespace drawbar {

// This process's place among the ranks, from the launcher's variables. Started alone, it is rank 0 of 1.
int rank();
int world_size();

}  // namespace drawbar
