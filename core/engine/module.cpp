// An Engine from a torch::nn::Module.
#include <torch/nn/module.h>

#include "engine/state.hpp"

namespace drawbar {
namespace {

NamedTensors tensors_of(const std::shared_ptr<torch::nn::Module>& model) {
  if (!model) throw Error("the model is null");
  return {model->named_parameters().pairs(), model->named_buffers().pairs()};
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

Engine::Engine(const std::shared_ptr<torch::nn::Module>& model, const Config& config, const EngineOptions& options)
    : Engine(tensors_of(model), config, options) {
  state_->enter_evaluation = [model] { return std::make_shared<EvaluationMode>(*model); };
}

}  // namespace drawbar
