#include "torch/parameter_groups.hpp"

#include <boost/algorithm/string/join.hpp>

#include "config/hjson.hpp"
#include "drawbar/util/log.hpp"
#include "engine/group_options.hpp"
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

// A group may rightly take nothing if its parameters are frozen, or if other groups of the config have them.
void check_idle_group(const config::NamedGroup& named, const std::vector<engine::Group>& groups,
                      engine::Parameters& parameters) {
  for (const engine::Group& group : groups) {
    for (const size_t index : group.parameters) {
      if ((!group.is_external && !group.read_options) || !named.matches(parameters[index].local().names)) continue;
      throw InputError(named.origin + " names " + util::quote(parameters[index].name()) +
                       ", which the program's own optimizer updates; make that group in the program, or remove it");
    }
  }
  const auto is_named = [&](const engine::LocalTensor& local) { return named.matches(local.names); };
  if (std::ranges::none_of(parameters.local_tensors(), is_named)) {
    throw InputError(named.origin + " names no parameter; its patterns must match all of a name, such as " +
                     util::quote(parameters[0].name()));
  }
  util::warn(named.origin + " takes no parameter, since those that it names are frozen or in other groups");
}

// Moves the parameters that the config's groups name into new groups at the end.
void split_by_name(std::vector<engine::Group>& groups, const std::vector<OpenGroup>& open_groups,
                   engine::Parameters& parameters, const Config& config, const config::Settings& settings) {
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
    if (groups.size() == groups_before) check_idle_group(named, groups, parameters);
  }
}

// A scheduler with rates of its own would give all groups the same one, unless it has a list of them. DeepSpeed's does
// so too, and its jobs count on that, so Python's groups are checked only if the config has added some.
void check_rates(const std::vector<engine::Group>& groups, const config::Settings& settings) {
  if (!settings.schedule || groups.size() < 2) return;
  if (!settings.scheduler && !util::Json::parse(settings.json).contains(util::Json::json_pointer("/optimizer/groups")))
    return;
  const engine::GroupOptions options(groups, settings.schedule);
  // Each schedule maps to the first group that gets it in place of its own rate.
  std::map<std::vector<double>, size_t> takers;
  const auto rate_of = [&](size_t group) {
    return host::find_option(options.group(group).optimizer.options, "lr")->number;
  };
  for (size_t group = 0; group < groups.size(); ++group) {
    if (groups[group].parameters.empty() || !options.is_rate_ignored(group)) continue;
    const size_t first = takers.try_emplace(options.upcoming_rates(group, rate_of(group)), group).first->second;
    if (rate_of(first) == rate_of(group)) continue;
    throw InputError(
        settings.schedule->origin + ": the parameter groups " + std::to_string(first) + " and " +
        std::to_string(group) + " differ in \"lr\", but the scheduler " + settings.schedule->plugin.name() +
        " gives both the same rate of its own; give its rates as lists, with one for each of the " +
        std::to_string(groups.size()) + " groups, or choose one that scales \"lr\", such as WarmupCosineLR");
  }
}

std::vector<engine::Group> external_groups(const std::vector<ParameterGroup>& wanted, engine::Parameters& parameters,
                                           const config::Settings& settings) {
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
  for (const auto& [named, choice] : settings.named_groups) check_idle_group(named, grouping.groups(), parameters);
  check_rates(grouping.groups(), settings);
  return grouping.groups();
}

}  // namespace

std::vector<engine::Group> form_groups(const EngineOptions& options, engine::Parameters& parameters,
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
  check_rates(groups, settings);
  return groups;
}

void name_tables(std::vector<engine::Group>& groups, const engine::Parameters& parameters,
                 const std::vector<LookupTable>& tables) {
  std::unordered_set<const c10::TensorImpl*> is_table;
  for (const LookupTable& table : tables) is_table.insert(table.weight.unsafeGetTensorImpl());
  for (engine::Group& group : groups) {
    host::Option* option = host::find_option(group.optimizer.options, "table_names");
    if (option == nullptr || option->is_set) continue;
    std::vector<std::string> names;
    for (const size_t index : group.parameters) {
      if (is_table.contains(parameters[index].tensor().unsafeGetTensorImpl()))
        names.push_back(parameters[index].name());
    }
    option->text = boost::join(names, "|");
    option->is_set = true;
  }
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
