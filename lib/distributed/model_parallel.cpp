#include "drawbar/model_parallel.hpp"

#include <algorithm>
#include <numeric>
#include <string>

#include "drawbar/error.hpp"
#include "drawbar/world.hpp"

namespace drawbar {
namespace {

using Groups = std::vector<std::vector<int>>;

Groups consecutive_groups(int size, int ranks) {
  if (size < 1 || ranks % size != 0) {
    throw InputError("the model-parallel size is " + std::to_string(size) + ", which does not divide the " +
                     std::to_string(ranks) + " ranks; change one of them");
  }
  Groups groups(static_cast<size_t>(ranks / size));
  for (int member = 0; member < ranks; ++member) groups[static_cast<size_t>(member / size)].push_back(member);
  return groups;
}

void check(const Groups& groups, int ranks) {
  std::vector<int> members;
  for (size_t i = 0; i < groups.size(); ++i) {
    if (i > 0 && !std::ranges::equal(groups[i - 1], groups[i], std::less()))
      throw InputError("model-parallel groups must have one size, and their n-th ranks the order of their first");
    members.insert(members.end(), groups[i].begin(), groups[i].end());
  }
  std::vector<int> everyone(static_cast<size_t>(ranks));
  std::iota(everyone.begin(), everyone.end(), 0);
  std::ranges::sort(members);
  if (members != everyone)
    throw InputError("the model-parallel groups must hold each of the " + std::to_string(ranks) + " ranks once");
}

size_t own_group(const Groups& groups) {
  const auto has_us = [us = rank()](const std::vector<int>& group) { return std::ranges::binary_search(group, us); };
  return static_cast<size_t>(std::ranges::find_if(groups, has_us) - groups.begin());
}

}  // namespace

ModelParallel::ModelParallel(Groups groups)
    : size_(groups.empty() ? 0 : static_cast<int>(groups[0].size())), groups_(std::move(groups)) {
  for (std::vector<int>& group : groups_) std::ranges::sort(group);
  std::ranges::sort(groups_);
}

Groups ModelParallel::groups() const {
  if (groups_.empty()) return consecutive_groups(size_, world_size());
  check(groups_, world_size());
  return groups_;
}

std::vector<int> ModelParallel::members() const {
  const Groups all = groups();
  return all[own_group(all)];
}

int ModelParallel::rank() const {
  const std::vector<int> group = members();
  return static_cast<int>(std::ranges::find(group, drawbar::rank()) - group.begin());
}

int ModelParallel::data_rank() const { return static_cast<int>(own_group(groups())); }
int ModelParallel::data_size() const { return static_cast<int>(groups().size()); }

std::vector<int> ModelParallel::data_members() const {
  const auto place = static_cast<size_t>(rank());
  std::vector<int> ranks;
  for (const std::vector<int>& group : groups()) ranks.push_back(group[place]);
  return ranks;
}

}  // namespace drawbar
