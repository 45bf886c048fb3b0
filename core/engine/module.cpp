// An Engine from a torch::nn::Module.
#include "engine/module.hpp"

#include <torch/nn/modules/embedding.h>

#include "engine/state.hpp"

namespace drawbar {
namespace {

NamedTensors tensors_of(const std::shared_ptr<torch::nn::Module>& model) {
  if (!model) throw Error("the model is null");
  NamedTensors tensors;
  tensors.add(*model);
  return tensors;
}

// Restores each module's own mode, since a program may keep some in evaluation mode while it trains.
class EvaluationMode {
 public:
  explicit EvaluationMode(torch::nn::Module& model) {
    modes_.emplace_back(&model, model.is_training());
    for (const auto& module : model.modules(false)) modes_.emplace_back(module.get(), module->is_training());
    model.eval();
  }
  EvaluationMode(EvaluationMode&&) = delete;
  ~EvaluationMode() {
    for (const auto& [module, was_training] : modes_) module->train(was_training);
  }

 private:
  std::vector<std::pair<torch::nn::Module*, bool>> modes_;  // parents first
};

}  // namespace

void engine::describe_alone(const torch::nn::Module& module, NamedTensors& model) {
  if (const auto* own = dynamic_cast<const SelfDescribing*>(&module)) own->describe(model);
  if (const auto* table = module.as<torch::nn::Embedding>())
    model.tables.push_back({table->weight, table->options.sparse()});
  if (const auto* table = module.as<torch::nn::EmbeddingBag>())
    model.tables.push_back({table->weight, table->options.sparse()});
}

void NamedTensors::add(const torch::nn::Module& module, const std::string& prefix) {
  for (const auto& named : module.named_parameters()) parameters.emplace_back(prefix + named.key(), named.value());
  for (const auto& named : module.named_buffers()) buffers.emplace_back(prefix + named.key(), named.value());
  engine::describe_alone(module, *this);
  for (const auto& child : module.modules(false)) engine::describe_alone(*child, *this);
}

Engine::Engine(const std::shared_ptr<torch::nn::Module>& model, const Config& config, const EngineOptions& options)
    : Engine(tensors_of(model), config, options) {
  state_->enter_evaluation = [model] { return std::make_shared<EvaluationMode>(*model); };
}

}  // namespace drawbar
