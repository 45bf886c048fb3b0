#pragma once

#include <vector>

#include "communicator.hpp"
#include "gpu.hpp"

namespace drawbar::communication {

// Where one group's collectives run.
struct Lane {
  std::vector<int> members;  // as ranks of the world
  int rank;                  // this one's place among them
  Communicator communicator;
  Stream stream{};

  int size() const { return static_cast<int>(members.size()); }
  int world_rank(int member) const { return members.at(static_cast<size_t>(member)); }
};

}  // namespace drawbar::communication
