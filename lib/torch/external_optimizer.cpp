#include "torch/external_optimizer.hpp"

#include <c10/util/ScopeExit.h>

#include <drawbar/sdk/optimizer.hpp>

#include "config/option_check.hpp"
#include "machine/services.hpp"
#include "torch/group_changes.hpp"

namespace drawbar::nn {
namespace {

struct External {
  static constexpr sdk::About about{"external", DRAWBAR_VERSION, "an optimizer that the program runs itself",
                                    DRAWBAR_OPTIMIZER_BF16 | DRAWBAR_OPTIMIZER_FP16 | DRAWBAR_TAKES_CUDA};
  static constexpr const char* state_schema = "external";
  static constexpr std::array<drawbar_slot, 0> slots{};
  static constexpr std::array options{
      sdk::number("lr", sdk::unset, "[0, inf)", "learning rate"),
      sdk::option("betas", DRAWBAR_OPTION_PAIR, sdk::unset, sdk::any_value, "decay rates of the averages")};

  static void update(const sdk::Step& /*step*/, sdk::Slices /*slices*/) {
    throw sdk::Error("the engine calls the program's step in its place");
  }
};

using WholeParameters = std::vector<engine::Block>;

// Calls `work` while each of these parameters is its master. Their gradients are used up.
void run_on_masters(WholeParameters wholes, const engine::Parameters& parameters, std::optional<float> gradient_scale,
                    const std::function<void()>& work) {
  struct Swap {
    at::Tensor parameter;
    at::Tensor weight;
    at::Tensor master;
  };
  std::vector<Swap> swaps;
  const auto swap_back = c10::make_scope_exit([&] {
    for (const Swap& swap : swaps) {
      swap.parameter.mutable_grad().reset();
      swap.parameter.set_data(swap.weight);
    }
  });
  for (engine::Block& whole : wholes) {
    const engine::Parameter& parameter = parameters[whole.parameter];
    const at::Tensor& tensor = parameter.tensor();
    const std::vector<int64_t> shape =
        parameter.is_updated_whole ? parameter.local().whole_shape : tensor.sizes().vec();
    tensor.set_data(swaps.emplace_back(tensor, tensor.variable_data(), whole.master.view(shape)).master);
    if (gradient_scale && !parameter.step.is_skipped)
      tensor.mutable_grad() = std::exchange(whole.gradient, {}).to(at::kFloat).mul_(*gradient_scale).view_as(tensor);
  }
  work();
  // The optimizer may have given a parameter new memory instead of writing in place.
  for (const Swap& swap : swaps) {
    if (!swap.master.is_set_to(swap.parameter)) swap.master.copy_(swap.parameter.detach());
  }
}

}  // namespace

host::Choice external_choice(const std::string& params, const std::string& owner) {
  host::Choice choice{host::Plugin::built_in(sdk::optimizer<External>), {}, &machine::services(), owner};
  for (const drawbar_option& option : External::options) choice.options.push_back(config::typed_option(option, {}));
  write_options(choice, params, owner);
  return choice;
}

ExternalOptimizers::ExternalOptimizers(std::optional<ExternalOptimizer> external,
                                       const std::vector<engine::Group>& groups, engine::ShardedModel& model)
    : external_(std::move(external)),
      groups_(&groups),
      parameters_(&model.parameters()),
      optimizers_(&model.optimizers()) {
  if (external_) plan_gathering(model.catalog(), model.world());
  for (size_t group = 0; group < groups.size(); ++group) {
    if (groups[group].client_step) client_groups_.push_back(group);
  }
  model.optimizers().set_external_update([this](float gradient_scale) {
    if (external_) with_owned_masters(gradient_scale, external_->step);
    for (const size_t group : client_groups_) step_client(group, gradient_scale);
  });
}

void ExternalOptimizers::plan_gathering(const engine::Catalog& catalog, const ProcessGroup& world) {
  using Mode = blocks::GatheredBlocks::Mode;
  std::vector<engine::MasterSlice> masters;
  for (const engine::Group& group : *groups_) {
    if (!group.parameters.empty())
      std::ranges::copy(optimizers_->state_of(group.parameters[0]).masters(), std::back_inserter(masters));
  }
  auto whole = sdk::sized<drawbar_needs>();
  whole.whole = 1;
  whole.alignment = 1;
  const Mode mode = external_->couples_tensors ? Mode::all_on_first_rank : Mode::all_at_once;
  blocks::GatheredBlocks::Needs needs;
  for (size_t index = 0; index < parameters_->size(); ++index) {
    const engine::Parameter& parameter = (*parameters_)[index];
    needs.emplace(index, whole);
    if (external_->couples_tensors && parameter.local().replicas->size() < world.size() &&
        !parameter.is_updated_whole) {
      throw InputError(
          "the optimizer may need all parameters at once, but no rank holds all experts; use an optimizer plugin, or "
          "if it updates each tensor by itself, set its couples_tensors to false");
    }
  }
  gathered_ = blocks::GatheredBlocks::plan(needs, *parameters_, catalog, world, masters, mode);
}

std::vector<at::Tensor> ExternalOptimizers::owned_parameters() const {
  std::vector<at::Tensor> owned;
  for (const blocks::GatheredBlocks& batch : gathered_) {
    for (const engine::Range& block : batch.own()) owned.push_back((*parameters_)[block.parameter].tensor());
  }
  return owned;
}

void ExternalOptimizers::with_owned_masters(std::optional<float> gradient_scale,
                                            const std::function<void()>& work) const {
  if (!external_) throw Error("with_masters is for an external optimizer, and this engine has none");
  std::vector<WholeParameters> batches;
  WholeParameters all;
  for (const blocks::GatheredBlocks& batch : gathered_) {
    for (engine::Block& whole : batches.emplace_back(batch.gather())) {
      all.push_back(whole);
      whole.gradient.reset();  // so that a 16-bit gradient is freed once it is cast
    }
  }
  run_on_masters(std::move(all), *parameters_, gradient_scale, work);
  for (size_t i = 0; i < batches.size(); ++i) gathered_[i].scatter(batches[i]);
}

// A client runs only where every rank's slices are whole parameters, so nothing has to be gathered.
void ExternalOptimizers::step_client(size_t group, float gradient_scale) const {
  const engine::Group& members = (*groups_)[group];
  if (members.parameters.empty()) return;
  const std::vector<engine::MasterSlice>& slices = optimizers_->state_of(members.parameters[0]).masters();
  WholeParameters wholes;
  for (const engine::MasterSlice& slice : slices)
    wholes.push_back({{slice.parameter, 0, slice.count(), slice.is_primary}, slice.gradient.clone(), slice.master});
  run_on_masters(std::move(wholes), *parameters_, gradient_scale,
                 [&] { members.client_step(optimizers_->options().learning_rate(group)); });
  std::ranges::for_each(slices, &engine::MasterSlice::copy_master_to_weight);
}

std::optional<std::string> ExternalOptimizers::client_group() const {
  return client_groups_.empty() ? std::nullopt : std::optional((*groups_)[client_groups_[0]].optimizer.origin);
}

}  // namespace drawbar::nn
