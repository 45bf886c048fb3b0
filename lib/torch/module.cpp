#include "torch/module.hpp"

#include <torch/nn/modules/embedding.h>

namespace drawbar {
namespace {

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

void nn::describe_alone(const torch::nn::Module& module, NamedTensors& model) {
  if (const auto* own = dynamic_cast<const SelfDescribing*>(&module)) own->describe(model);
  if (const auto* table = module.as<torch::nn::Embedding>())
    model.tables.push_back({table->weight, table->options.sparse()});
  if (const auto* table = module.as<torch::nn::EmbeddingBag>())
    model.tables.push_back({table->weight, table->options.sparse()});
}

void NamedTensors::add(const torch::nn::Module& module, const std::string& prefix) {
  for (const auto& named : module.named_parameters()) parameters.emplace_back(prefix + named.key(), named.value());
  for (const auto& named : module.named_buffers()) buffers.emplace_back(prefix + named.key(), named.value());
  nn::describe_alone(module, *this);
  for (const auto& child : module.modules(false)) nn::describe_alone(*child, *this);
}

NamedTensors nn::tensors_of(const torch::nn::Module& module) {
  NamedTensors tensors;
  tensors.add(module);
  return tensors;
}

std::shared_ptr<void> nn::enter_evaluation_mode(torch::nn::Module& model) {
  return std::make_shared<EvaluationMode>(model);
}

}  // namespace drawbar
