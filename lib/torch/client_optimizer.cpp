#include "torch/client_optimizer.hpp"

#include <c10/util/ScopeExit.h>
#include <drawbar/abi/sharding.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/sgd.h>

#include <unordered_set>

#include "config/option_check.hpp"
#include "config/settings.hpp"
#include "torch/external_optimizer.hpp"

namespace drawbar::nn {
namespace {

namespace optim = torch::optim;
using util::Json;
using Client = std::shared_ptr<optim::Optimizer>;

template <class Options>
std::optional<Json> adam_params(const optim::OptimizerOptions& given, bool is_decoupled) {
  const auto& options = dynamic_cast<const Options&>(given);
  if (options.amsgrad()) return std::nullopt;
  return Json{{"lr", options.lr()},
              {"betas", {std::get<0>(options.betas()), std::get<1>(options.betas())}},
              {"eps", options.eps()},
              {"weight_decay", options.weight_decay()},
              {"adam_w_mode", is_decoupled}};
}

// Translates one of the client's groups into a config's optimizer block, or gives nullopt if no block does the same.
std::optional<Json> as_block(const optim::Optimizer& client, size_t group) {
  const optim::OptimizerOptions& given = client.param_groups()[group].options();
  const auto block = [](const char* type, const std::optional<Json>& params) {
    return params ? std::optional(Json{{"type", type}, {"params", *params}}) : std::nullopt;
  };
  if (typeid(client) == typeid(optim::Adam)) return block("Adam", adam_params<optim::AdamOptions>(given, false));
  if (typeid(client) == typeid(optim::AdamW)) return block("AdamW", adam_params<optim::AdamWOptions>(given, true));
  if (typeid(client) == typeid(optim::SGD)) {
    const auto& options = dynamic_cast<const optim::SGDOptions&>(given);
    return block("SGD", Json{{"lr", options.lr()},
                             {"momentum", options.momentum()},
                             {"dampening", options.dampening()},
                             {"weight_decay", options.weight_decay()},
                             {"nesterov", options.nesterov()}});
  }
  if (typeid(client) == typeid(optim::Adagrad)) {
    const auto& options = dynamic_cast<const optim::AdagradOptions&>(given);
    // LibTorch fills the sums at construction, from the defaults and not from the group.
    const double start = dynamic_cast<const optim::AdagradOptions&>(client.defaults()).initial_accumulator_value();
    return block("Adagrad", Json{{"lr", options.lr()},
                                 {"lr_decay", options.lr_decay()},
                                 {"eps", options.eps()},
                                 {"weight_decay", options.weight_decay()},
                                 {"initial_accumulator_value", start}});
  }
  return std::nullopt;
}

std::optional<std::string> why_opaque(const optim::Optimizer& client) {
  for (size_t group = 0; group < client.param_groups().size(); ++group) {
    if (!as_block(client, group)) return "it is no stock Adam, AdamW, SGD or Adagrad, or it uses amsgrad";
  }
  const bool has_stepped = std::ranges::any_of(client.state(), [](const auto& entry) {
    const auto* adagrad = dynamic_cast<const optim::AdagradParamState*>(entry.second.get());
    return adagrad == nullptr || adagrad->step() > 0;
  });
  return has_stepped ? std::optional("it already holds state from earlier steps") : std::nullopt;
}

engine::Group translated_group(const Client& client, size_t index, const Config& config, const std::string& name) {
  const Json block = as_block(*client, index).value();
  engine::Group group;
  group.optimizer = config::resolve_group_optimizer(config, block["type"], block["params"].dump(), name);
  group.read_options = [client, index, plugin = group.optimizer.plugin](host::Options& options) {
    const std::optional<Json> now = as_block(*client, index);
    if (!now) throw Error("amsgrad cannot be switched on during a run");
    for (size_t i = 0; i < options.size(); ++i) {
      if (now->at("params").contains(options[i].name))
        options[i] = config::typed_option(plugin.options()[i], now->at("params")[options[i].name]);
    }
  };
  group.write_rate = [client, index](double rate) { client->param_groups()[index].options().set_lr(rate); };
  return group;
}

// The engine sees one learning rate of a client that runs as it is: that of its first group.
class ClientRate {
 public:
  explicit ClientRate(Client client) : client_(std::move(client)) {}

  // Gives nullopt if the client's options do not implement get_lr.
  std::optional<double> get() const {
    try {
      return client_->param_groups()[0].options().get_lr();
    } catch (const c10::Error&) {
      return std::nullopt;
    }
  }

  // The other groups keep their proportion to the first, even after a time at rate 0.
  void set(double first) {
    std::vector<optim::OptimizerParamGroup>& groups = client_->param_groups();
    const double before = get().value();
    proportions_.resize(groups.size(), 1);
    for (size_t i = 0; i < groups.size(); ++i) {
      if (before > 0) proportions_[i] = groups[i].options().get_lr() / before;
      groups[i].options().set_lr(proportions_[i] * first);
    }
  }

  // The client gets its own rates back afterwards, since the scheduler starts from those in each step.
  void step_at(double scheduled) {
    if (std::isnan(scheduled) || scheduled == get()) return void(client_->step());
    std::vector<double> own;
    for (const optim::OptimizerParamGroup& group : client_->param_groups()) own.push_back(group.options().get_lr());
    const auto restore = c10::make_scope_exit([&] {
      for (size_t i = 0; i < own.size(); ++i) client_->param_groups()[i].options().set_lr(own[i]);
    });
    set(scheduled);
    client_->step();
  }

 private:
  Client client_;
  std::vector<double> proportions_;
};

ClientGroup external_group(const Client& client, const std::string& name) {
  ClientGroup result{{}, {.optimizer = external_choice("", name), .is_external = true}};
  std::unordered_set<const c10::TensorImpl*> seen;
  for (optim::OptimizerParamGroup& group : client->param_groups()) {
    // Module::parameters lists a tied weight once for each name, and the client would update it as often.
    std::erase_if(group.params(),
                  [&](const at::Tensor& tensor) { return !seen.insert(tensor.unsafeGetTensorImpl()).second; });
    result.tensors.insert(result.tensors.end(), group.params().begin(), group.params().end());
  }
  const auto rate = std::make_shared<ClientRate>(client);
  result.group.client_step = [rate](double scheduled) { rate->step_at(scheduled); };
  if (!rate->get()) return result;
  result.group.read_options = [rate](host::Options& options) {
    host::Option& option = *host::find_option(options, "lr");
    option.is_set = true;
    option.number = rate->get().value();
  };
  result.group.write_rate = [rate](double value) { rate->set(value); };
  return result;
}

}  // namespace

std::vector<ClientGroup> groups_of_client(const Client& client, const Config& config, const host::Plugin& sharding,
                                          const std::string& name) {
  if (dynamic_cast<const optim::LBFGS*>(client.get()) != nullptr) {
    throw InputError(
        name + ": LBFGS evaluates the loss again within a step, which an engine cannot do; choose another optimizer");
  }
  if (const std::optional<std::string> why = why_opaque(*client)) {
    if (sharding.can(DRAWBAR_SHARDING_KEEPS_WHOLE_PARAMETERS)) return {external_group(client, name)};
    throw InputError(
        name + ": the sharding " + sharding.name() + " cannot cut the state of this optimizer, since " + *why +
        "; set zero_optimization.stage to 0, or use an optimizer plugin (`drawbar new-plugin` starts one)");
  }
  std::vector<ClientGroup> groups;
  for (const optim::OptimizerParamGroup& group : client->param_groups()) {
    groups.push_back({group.params(), translated_group(client, groups.size(), config, name)});
  }
  return groups;
}

}  // namespace drawbar::nn
