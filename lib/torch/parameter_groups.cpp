#include "torch/parameter_groups.hpp"

#include "config/settings.hpp"
#include "drawbar/util/log.hpp"
#include "torch/client_optimizer.hpp"

namespace drawbar::nn {
namespace {

class Grouping {
 public:
  explicit Grouping(const engine::Parameters& parameters) : parameters_(&parameters), group_of_(parameters.size()) {}

  const std::vector<engine::Group>& groups() const { return groups_; }

  void add(const std::vector<at::Tensor>& tensors, engine::Group group) {
    for (const at::Tensor& tensor : tensors) {
      const std::optional<size_t> index = tensor.defined() ? parameters_->index_of(tensor) : std::nullopt;
      // A tied parameter comes up once for each of its names.
      if (!index || group_of_[*index] == groups_.size()) continue;
      if (group_of_[*index]) {
        throw InputError("the parameter " + util::quote((*parameters_)[*index].name()) +
                         " is in two groups; keep it in one");
      }
      group_of_[*index] = groups_.size();
      group.parameters.push_back(*index);
    }
    groups_.push_back(std::move(group));
  }

  std::vector<size_t> left_over() const {
    std::vector<size_t> rest;
    for (size_t index = 0; index < group_of_.size(); ++index) {
      if (!group_of_[index]) rest.push_back(index);
    }
    return rest;
  }

 private:
  const engine::Parameters* parameters_;
  std::vector<engine::Group> groups_;
  std::vector<std::optional<size_t>> group_of_;
};

}  // namespace

std::vector<engine::Group> form_groups(const std::vector<ParameterGroup>& wanted, const engine::Parameters& parameters,
                                       const Config& config, const host::Plugin& sharding) {
  if (parameters.size() == 0) throw InputError("the model has no parameter that requires a gradient");
  Grouping grouping(parameters);
  for (const ParameterGroup& given : wanted) {
    const std::string name = "parameter group " + std::to_string(grouping.groups().size());
    if (!given.client) {
      grouping.add(given.parameters,
                   {.optimizer = config::resolve_group_optimizer(config, given.optimizer, given.params, name)});
    } else if (given.parameters.empty() && given.optimizer.empty() && given.params.empty()) {
      for (const auto& [tensors, group] : groups_of_client(given.client, parameters, config, sharding, name))
        grouping.add(tensors, group);
    } else {
      throw InputError(name +
                       ": a client optimizer brings its own parameters and options; leave the other fields empty");
    }
  }

  std::vector<engine::Group> groups = grouping.groups();
  const std::vector<size_t> rest = grouping.left_over();
  if (rest.empty()) return groups;
  const std::string who =
      wanted.empty() ? "the model" : util::quote(parameters[rest[0]].name()) + ", which is in no group";
  groups.push_back({.parameters = rest, .optimizer = config::resolve_group_optimizer(config, "", "", who)});
  return groups;
}

}  // namespace drawbar::nn
