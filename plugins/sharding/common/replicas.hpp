// The ranks that hold the same parameters, as the groups that shard them.
#pragma once

#include <drawbar/abi/sharding.h>

#include <span>

namespace drawbar::sharding {

struct Group {
  int rank = 0;
  int size = 1;
  drawbar_channel* gradient_channel = nullptr;
  drawbar_channel* weight_channel = nullptr;
};

// Usually all replicas form one shard group. Under hybrid sharding there are several, such as one for each host. Each
// then has all the weights and gradients, and only the optimizer's state is sharded over all replicas.
struct Replicas {
  // A shard group has the replicas among `shard_size` consecutive ranks of the run. With 0 or 1, there is one group.
  Replicas(const drawbar_plan& plan, const drawbar_replicas& all, int64_t shard_size = 0);

  bool is_hybrid() const { return across.size > 1; }

  std::span<const int64_t> parameters;
  Group within;  // this rank's shard group
  Group across;  // the ranks that have the same shard in their groups
};

}  // namespace drawbar::sharding
