#include "torch/parameter_groups.hpp"

#include <boost/algorithm/string/join.hpp>

#include "config/hjson.hpp"
#include "drawbar/util/log.hpp"
#include "torch/client_optimizer.hpp"
#include "torch/external_optimizer.hpp"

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

// A group that runs the config's optimizer, with the program's changes to its options.
struct OpenGroup {
  size_t index;
  std::string params;
};

// The options of the config's group override the program's. If the group names another optimizer, that one inherits
// only the options that it declares.
host::Choice refined(const Config& config, const config::NamedGroup& named, const host::Choice& alone,
                     const OpenGroup& open) {
  util::Json params = util::Json::object();
  const util::Json inherited = open.params.empty() ? params : config::parse_hjson(open.params, named.origin).root;
  for (const auto& [key, value] : inherited.items()) {
    if (host::find_option(alone.options, key) != nullptr) params[key] = value;
  }
  params.update(named.params);
  return config::resolve_group_optimizer(config, named.type, params.dump(), named.origin);
}

// Moves the parameters that the config's groups name into new groups at the end.
void split_by_name(std::vector<engine::Group>& groups, const std::vector<OpenGroup>& open_groups,
                   const engine::Parameters& parameters, const Config& config, const config::Settings& settings) {
  for (const auto& entry : settings.named_groups) {
    const config::NamedGroup& named = entry.first;
    const auto is_named = [&](size_t index) { return named.matches(parameters[index].local().names); };
    const size_t groups_before = groups.size();
    for (const OpenGroup& open : open_groups) {
      std::vector<size_t> taken;
      std::ranges::copy_if(groups[open.index].parameters, std::back_inserter(taken), is_named);
      std::erase_if(groups[open.index].parameters, is_named);
      if (!taken.empty())
        groups.push_back({.parameters = taken, .optimizer = refined(config, named, entry.second, open)});
    }
    if (groups.size() == groups_before)
      util::warn(named.origin + " takes no parameter; its patterns must match all of a name, such as " +
                 util::quote(parameters[0].name()));
  }
}

std::vector<engine::Group> external_groups(const std::vector<ParameterGroup>& wanted,
                                           const engine::Parameters& parameters, const config::Settings& settings) {
  if (!settings.named_groups.empty())
    util::warn("the program has its own optimizer, so \"optimizer.groups\" has no effect");
  Grouping grouping(parameters);
  for (const ParameterGroup& given : wanted) {
    const std::string name = "parameter group " + std::to_string(grouping.groups().size());
    if (given.client || !given.optimizer.empty())
      throw InputError(name + ": an external optimizer runs all groups; name no other");
    grouping.add(given.parameters, {.optimizer = external_choice(given.params, name), .is_external = true});
  }
  if (const std::vector<size_t> rest = grouping.left_over(); !rest.empty())
    throw InputError(util::quote(parameters[rest[0]].name()) +
                     " is in no group of the external optimizer; add it to one, or freeze it");
  return grouping.groups();
}

}  // namespace

std::vector<engine::Group> form_groups(const EngineOptions& options, const engine::Parameters& parameters,
                                       const Config& config, const config::Settings& settings) {
  const std::vector<ParameterGroup>& wanted = options.groups;
  if (options.external_optimizer) return external_groups(wanted, parameters, settings);
  Grouping grouping(parameters);
  std::vector<OpenGroup> open_groups;
  for (const ParameterGroup& given : wanted) {
    const std::string name = "parameter group " + std::to_string(grouping.groups().size());
    if (!given.client) {
      if (given.optimizer.empty()) open_groups.push_back({grouping.groups().size(), given.params});
      grouping.add(given.parameters,
                   {.optimizer = config::resolve_group_optimizer(config, given.optimizer, given.params, name)});
    } else if (given.parameters.empty() && given.optimizer.empty() && given.params.empty()) {
      for (const auto& [tensors, group] : groups_of_client(given.client, config, settings.sharding.plugin, name))
        grouping.add(tensors, group);
    } else {
      throw InputError(name +
                       ": a client optimizer brings its own parameters and options; leave the other fields empty");
    }
  }

  std::vector<engine::Group> groups = grouping.groups();
  if (const std::vector<size_t> rest = grouping.left_over(); !rest.empty()) {
    const std::string who =
        wanted.empty() ? "the model" : util::quote(parameters[rest[0]].name()) + ", which is in no group";
    open_groups.push_back({groups.size(), ""});
    groups.push_back({.parameters = rest, .optimizer = config::resolve_group_optimizer(config, "", "", who)});
  }
  split_by_name(groups, open_groups, parameters, config, settings);
  return groups;
}

std::string optimizer_names(const std::vector<engine::Group>& groups) {
  std::vector<std::string> names;
  for (const engine::Group& group : groups) {
    const std::string name = group.optimizer.label();
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  }
  return names.empty() ? "none" : boost::join(names, " + ");
}

}  // namespace drawbar::nn
