#include "api/training.hpp"

#include "machine/kernel_check.hpp"
#include "offload/disks.hpp"
#include "sparse/layouts.hpp"
#include "torch/local_tensors.hpp"
#include "torch/model_checks.hpp"
#include "torch/parameter_groups.hpp"

namespace drawbar::runtime {
namespace {

// A model that lists its parameters as frozen is meant to run forward only.
std::vector<engine::Group> groups_for(const NamedTensors& model, engine::Parameters& parameters, const Config& config,
                                      const config::Settings& settings, const EngineOptions& options,
                                      const std::vector<LookupTable>& tables) {
  nn::check_parameters(parameters);
  if (parameters.size() > 0) {
    std::vector<engine::Group> groups = nn::form_groups(options, parameters, config, settings);
    nn::name_tables(groups, parameters, tables);
    sparse::choose_gradient_layouts(parameters, groups, model.tables, settings.has_sparse_gradients);
    for (engine::Group& group : groups) {
      nn::fit_to_optimizer(group, parameters);
      if (!group.is_external && !group.client_step)
        group.optimizer = machine::checked_on(parameters.device(), group.optimizer);
    }
    return groups;
  }
  if (model.frozen.empty()) throw InputError("the model has no parameter that requires a gradient");
  return {};
}

}  // namespace

Selection::Selection(const NamedTensors& model, const EngineOptions& options, const Config& config,
                     config::Settings given, const host::Precision& precision, at::Device device,
                     const std::vector<LookupTable>& named_tables)
    : settings(std::move(given)),
      parameters(nn::local_tensors_of(model), precision, device),
      groups(groups_for(model, parameters, config, settings, options, named_tables)) {
  offload::open_disks(settings, parameters, groups, model.units);
}

Training::Training(std::unique_ptr<Selection> chosen, const NamedTensors& model, const EngineOptions& options,
                   host::Precision& precision, const tensor::Communicator& world)
    : selection(std::move(chosen)),
      sharded_model(selection->settings, selection->parameters, selection->groups, model.units, world,
                    options.model_parallel.members()),
      external_optimizers(options.external_optimizer, selection->groups, sharded_model),
      stepper(selection->settings, precision, sharded_model),
      access(selection->settings, stepper) {
  if (options.external_optimizer && options.external_optimizer->answer)
    sharded_model.turns().serve_with(engine::Turn::Kind::question, options.external_optimizer->answer);
}

}  // namespace drawbar::runtime
