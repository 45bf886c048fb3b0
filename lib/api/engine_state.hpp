// All that an Engine holds: the core's Stepper, put together with the library's parts.
#pragma once

#include "api/fp32_lookups.hpp"
#include "api/fp32_matmuls.hpp"
#include "api/runtime.hpp"
#include "api/training.hpp"
#include "checkpoint/restorer.hpp"
#include "report/reporter.hpp"

namespace drawbar {

// Members are made in this order, so the config and the groups are checked before the ranks meet and the model is
// changed.
struct Engine::State {
  State(NamedTensors given, const ResolvedConfig& resolved, EngineOptions wanted);

  engine::Parameters& parameters() const { return training->selection->parameters; }
  const std::vector<engine::Group>& groups() const { return training->selection->groups; }
  engine::ShardedModel& sharded_model() const { return training->sharded_model; }
  engine::Stepper& stepper() const { return training->stepper; }
  engine::Backward& backward() const { return training->stepper.backward(); }
  access::Weights& weights() const { return training->access.weights(); }
  access::Gradients& gradients() const { return training->access.gradients(); }
  checkpoint::Restorer restorer() { return {stepper(), weights(), datasets, saver}; }

  // These make the training parts, at the start and for each new plan.
  std::unique_ptr<runtime::Selection> select(const NamedTensors& tensors) const;
  std::unique_ptr<runtime::Training> plan(std::unique_ptr<runtime::Selection> selection);
  void begin_training();

  // `follow_unfrozen` makes a new plan if a parameter that was frozen in this one requires a gradient.
  bool has_unfrozen() const;
  void replan();
  void follow_unfrozen();

  void require_optimizer(const std::string& call) const;
  size_t trained_index(const at::Tensor& parameter) const;

  // Returns nothing if this rank holds no trainable parameter of that name.
  std::optional<size_t> index_named(const std::string& name) const;

  // A checkpoint from before optimizers were told of tables has a matrix's state for them, and its run goes on that
  // way. Returns true if that needs a new plan.
  bool forget_matrix_tables(const std::filesystem::path& folder, const LoadOptions& load);

  // A load has dropped the step's gradients, unless it found nothing or was refused.
  void after_load() const;

  std::optional<runtime::MemoryCache> memory_cache;  // declared first, so that it is destroyed last
  NamedTensors model;
  std::vector<LookupTable> named_tables;
  EngineOptions options;
  Config config;
  config::Settings settings;
  data::Datasets datasets;
  at::Device device;
  host::Precision precision;
  std::unique_ptr<runtime::Selection> first_selection;
  distributed::ProcessGroups process_groups;
  std::unique_ptr<runtime::Training> training;
  checkpoint::Saver saver{settings, datasets};
  report::Reporter reporter{settings, process_groups, training->stepper};
  std::vector<at::Tensor> dormant;

  std::deque<runtime::Fp32Matmuls> fp32_matmuls;
  std::optional<runtime::Fp32Lookups> fp32_lookups;
  std::shared_ptr<torch::nn::Module> module;  // null if the model was given as NamedTensors
  bool is_evaluating = false;
};

}  // namespace drawbar
