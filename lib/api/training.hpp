// The parts of an engine that depend on which parameters it trains. They are made anew when that changes.
#pragma once

#include "access/model_access.hpp"
#include "config/settings.hpp"
#include "drawbar/engine.hpp"
#include "torch/external_optimizer.hpp"

namespace drawbar::runtime {

// The parameters and their groups. Making this checks them, and changes none of the model's tensors. An optimizer
// that treats tables apart, as Muon does, is told of the `named_tables`.
struct Selection {
  Selection(const NamedTensors& model, const EngineOptions& options, const Config& config, config::Settings given,
            const host::Precision& precision, at::Device device, const std::vector<LookupTable>& named_tables);

  config::Settings settings;  // this copy has the disks for these parameters
  engine::Parameters parameters;
  std::vector<engine::Group> groups;
};

// All ranks make this together.
struct Training {
  Training(std::unique_ptr<Selection> chosen, const NamedTensors& model, const EngineOptions& options,
           host::Precision& precision, const tensor::Communicator& world);

  std::unique_ptr<Selection> selection;
  engine::ShardedModel sharded_model;
  nn::ExternalOptimizers external_optimizers;
  engine::Stepper stepper;
  access::ModelAccess access;
};

}  // namespace drawbar::runtime
