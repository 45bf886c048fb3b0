#include "torch/client_optimizer.hpp"

#include <c10/util/ScopeExit.h>
#include <drawbar/abi/sharding.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/sgd.h>

#include <drawbar/sdk/optimizer.hpp>

#include "config/option_check.hpp"
#include "config/settings.hpp"
#include "machine/services.hpp"
#include "tensor/buffer.hpp"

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

// One of the client's groups as a config's optimizer block, if a config can say all that it does.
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

// Runs the client's own step on the fp32 masters, which stand in for its parameters' data meanwhile.
class Adapter {
 public:
  static constexpr sdk::About about{"client", DRAWBAR_VERSION, "the program's own optimizer",
                                    DRAWBAR_OPTIMIZER_BF16 | DRAWBAR_OPTIMIZER_FP16 | DRAWBAR_TAKES_CUDA};
  static constexpr const char* state_schema = "opaque";
  static constexpr std::array<drawbar_slot, 0> slots{};
  static constexpr std::array options{sdk::number("lr", sdk::unset, sdk::any_value, "the rate of its first group")};

  Adapter() = default;
  Adapter(Client client, const engine::Parameters& parameters) : client_(std::move(client)) {
    for (const engine::Parameter& parameter : parameters.trainable())
      tensors_[&parameter.whole_description()] = parameter.tensor();
  }

  // Nothing if the client's options have no get_lr.
  std::optional<double> rate() const {
    try {
      return client_->param_groups()[0].options().get_lr();
    } catch (const c10::Error&) {
      return std::nullopt;
    }
  }

  // The other groups keep their proportion to the first, also through a time at rate 0.
  void set_rate(double first) {
    std::vector<optim::OptimizerParamGroup>& groups = client_->param_groups();
    const double before = rate().value();
    proportions_.resize(groups.size(), 1);
    for (size_t i = 0; i < groups.size(); ++i) {
      if (before > 0) proportions_[i] = groups[i].options().get_lr() / before;
      groups[i].options().set_lr(proportions_[i] * first);
    }
  }

  void update(const sdk::Step& step, sdk::Slices slices) {
    std::vector<at::Tensor> own_data;
    std::vector<double> own_rates;
    const auto restore = c10::make_scope_exit([&] {
      for (size_t i = 0; i < own_data.size(); ++i) swap_in(*slices[i], own_data[i], {});
      for (size_t i = 0; i < own_rates.size(); ++i) client_->param_groups()[i].options().set_lr(own_rates[i]);
    });
    if (step.options.is_set("lr") && step.options.number("lr") != rate()) {
      for (const optim::OptimizerParamGroup& group : client_->param_groups())
        own_rates.push_back(group.options().get_lr());
      set_rate(step.options.number("lr"));
    }
    for (const drawbar_slice* slice : slices) {
      own_data.push_back(tensors_.at(slice->parameter).detach());
      const at::Tensor gradient = tensor::view_of(slice->gradient).to(at::kFloat).mul(step.gradient_scale);
      swap_in(*slice, master_of(*slice).view_as(own_data.back()), gradient.view_as(own_data.back()));
    }
    client_->step();
    for (const drawbar_slice* slice : slices) {
      // Copied even to the master, in case the client gave the parameter new data.
      const at::Tensor updated = tensors_.at(slice->parameter).detach().flatten();
      for (const at::Tensor& target : {master_of(*slice), tensor::view_of(slice->weight)}) {
        if (target.const_data_ptr() != updated.const_data_ptr()) target.copy_(updated);
      }
    }
  }

 private:
  static at::Tensor master_of(const drawbar_slice& slice) {
    return tensor::view_of({slice.master, slice.count, DRAWBAR_FP32, slice.weight.device});
  }

  void swap_in(const drawbar_slice& slice, const at::Tensor& data, const at::Tensor& gradient) const {
    const at::Tensor& parameter = tensors_.at(slice.parameter);
    parameter.set_data(data);
    parameter.mutable_grad() = gradient;
  }

  Client client_;
  std::vector<double> proportions_;
  std::map<const drawbar_parameter*, at::Tensor> tensors_;
};

ClientGroup adapted_group(const Client& client, const engine::Parameters& parameters, const std::string& name) {
  const auto adapter = std::make_shared<Adapter>(client, parameters);
  ClientGroup adapted;
  std::unordered_set<const c10::TensorImpl*> seen;
  for (optim::OptimizerParamGroup& group : client->param_groups()) {
    // Module::parameters lists a tied weight once for each name, and the client would update it as often.
    std::erase_if(group.params(),
                  [&](const at::Tensor& tensor) { return !seen.insert(tensor.unsafeGetTensorImpl()).second; });
    adapted.tensors.insert(adapted.tensors.end(), group.params().begin(), group.params().end());
  }
  adapted.group.optimizer = {.plugin = host::Plugin::built_in(sdk::optimizer<Adapter>),
                             .options = {config::typed_option(Adapter::options[0], {})},
                             .services = &machine::services(),
                             .origin = name,
                             .instance = adapter};
  if (!adapter->rate()) return adapted;
  adapted.group.read_options = [adapter](host::Options& options) {
    options[0] = config::typed_option(Adapter::options[0], adapter->rate().value());
  };
  adapted.group.write_rate = [adapter](double rate) { adapter->set_rate(rate); };
  return adapted;
}

}  // namespace

std::vector<ClientGroup> groups_of_client(const Client& client, const engine::Parameters& parameters,
                                          const Config& config, const host::Plugin& sharding, const std::string& name) {
  if (dynamic_cast<const optim::LBFGS*>(client.get()) != nullptr) {
    throw InputError(
        name + ": LBFGS evaluates the loss again within a step, which an engine cannot do; choose another optimizer");
  }
  if (const std::optional<std::string> why = why_opaque(*client)) {
    if (sharding.can(DRAWBAR_SHARDING_KEEPS_WHOLE_PARAMETERS)) return {adapted_group(client, parameters, name)};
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
