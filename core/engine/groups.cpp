#include "engine/groups.hpp"

#include "process/log.hpp"

namespace drawbar::engine {

std::vector<Group> form_groups(const std::vector<ParameterGroup>& wanted, const Parameters& parameters,
                               const Config& config) {
  if (parameters.size() == 0) throw InputError("the model has no parameter that requires a gradient");
  std::vector<Group> groups;
  std::vector<std::optional<size_t>> group_of(parameters.size());
  for (const ParameterGroup& given : wanted) {
    const size_t number = groups.size();
    Group& group = groups.emplace_back();
    group.optimizer = config::resolve_group_optimizer(config, given.optimizer, given.params,
                                                      "parameter group " + std::to_string(number));
    for (const at::Tensor& tensor : given.parameters) {
      const std::optional<size_t> index = tensor.defined() ? parameters.index_of(tensor) : std::nullopt;
      // A tied parameter comes up once for each of its names.
      if (!index || group_of[*index] == number) continue;
      if (group_of[*index]) {
        throw InputError("the parameter " + process::quote(parameters[*index].name()) +
                         " is in two groups; keep it in one");
      }
      group_of[*index] = number;
      group.parameters.push_back(*index);
    }
  }

  std::vector<size_t> rest;
  for (size_t index = 0; index < parameters.size(); ++index) {
    if (!group_of[index]) rest.push_back(index);
  }
  if (rest.empty()) return groups;
  const std::string who =
      wanted.empty() ? "the model" : process::quote(parameters[rest[0]].name()) + ", which is in no group";
  groups.push_back({rest, config::resolve_group_optimizer(config, "", "", who)});
  return groups;
}

}  // namespace drawbar::engine
