// What a process group's collectives run on: its ranks, its NCCL communicator and its CUDA stream.
#pragma once

#include <vector>

#include "communicator.hpp"
#include "gpu.hpp"

namespace drawbar::communication {

struct GroupContext {
  std::vector<int> members;  // the members' global ranks
  int rank;                  // this process's index in `members`
  Communicator communicator;
  Stream stream{};

  int size() const { return static_cast<int>(members.size()); }
  int world_rank(int member) const { return members.at(static_cast<size_t>(member)); }
};

}  // namespace drawbar::communication
