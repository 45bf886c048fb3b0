#include "replicas.hpp"

#include <drawbar/sdk/sharding.hpp>
#include <map>
#include <vector>

namespace drawbar::sharding {

Replicas::Replicas(const drawbar_plan& plan, const drawbar_replicas& all, int64_t shard_size)
    : parameters(all.parameters, static_cast<size_t>(all.parameter_count)),
      within{all.rank, all.size, all.gradient_channel, all.weight_channel} {
  if (shard_size <= 1) return;
  std::map<int64_t, std::vector<int32_t>> groups;
  for (int32_t member = 0; member < all.size; ++member) groups[all.world_ranks[member] / shard_size].push_back(member);
  if (groups.size() == 1) return;

  const std::vector<int32_t>& own = groups.at(all.world_ranks[all.rank] / shard_size);
  const int place = all.rank - own[0];
  std::vector<int32_t> counterparts;
  for (const auto& [number, members] : groups) {
    sdk::require(members.size() == own.size(),
                 "groups of " + std::to_string(shard_size) + " ranks hold unequal numbers of the copies of \"" +
                     plan.parameters[parameters[0]]->name +
                     "\"; make the shard size divide the ranks, and fit the tensor and expert sizes");
    counterparts.push_back(members[static_cast<size_t>(place)]);
  }
  const sdk::ShardingHost host(plan);
  const auto size = static_cast<int>(own.size());
  within = {place, size, host.split(all.gradient_channel, own), host.split(all.gradient_channel, own)};
  // Gradients and weights never cross the groups at the same time.
  drawbar_channel* const channel = host.split(all.gradient_channel, counterparts);
  across = {all.rank / size, all.size / size, channel, channel};
}

}  // namespace drawbar::sharding
