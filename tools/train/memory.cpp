#include "train/memory.hpp"

#include "drawbar/memory.hpp"
#include "train/gpt.hpp"

namespace drawbar::train {
namespace {

// LibTorch's own pages, and its kernels' scratch space.
constexpr double runtime_megabytes = 160;

// Lists one rank's parameters. Each block is a unit, and so are the two embedding tables.
std::vector<ParameterShape> parameters_of(const ModelShape& shape, const Config& config, int ranks) {
  ModelShape dense = shape;
  dense.experts = 0;
  const Gpt model(dense, Config::parse("{}"));
  const auto ep_size = static_cast<int>(config.get<int64_t>("moe.ep_size").value_or(1));
  const int64_t own_experts = config.get<int64_t>("moe.num_experts").value_or(1) / ep_size;
  std::vector<ParameterShape> parameters;
  for (const auto& [name, tensor] : model.tensors().parameters) {
    ParameterShape parameter{name, tensor.sizes().vec(), name.starts_with("h.") ? std::stoi(name.substr(2)) : -1};
    const bool is_expert = shape.experts > 0 && *parameter.unit % 2 == 1 && name.find(".mlp.") != std::string::npos;
    if (is_expert) parameter.replicas = ranks / ep_size;
    parameters.insert(parameters.end(), is_expert ? static_cast<size_t>(own_experts) : 1, parameter);
  }
  return parameters;
}

}  // namespace

int64_t checkpoint_bytes(const ModelShape& shape, const ResolvedConfig& resolved) {
  int64_t bytes = 0;
  for (const ParameterShape& parameter : parameters_of(shape, Config::parse("{}"), 1))
    bytes += resolved.state_bytes(parameter.name, parameter.shape).saved;
  return bytes;
}

Megabytes estimate_megabytes(const ModelSource& model, const ResolvedConfig& resolved, int ranks, int stage) {
  const ModelShape& shape = model.shape;
  const Config config = resolved.config();
  const ParameterBytes bytes = resolved.parameter_bytes();
  const auto real = [](int64_t number) { return static_cast<double>(number); };
  const MemoryEstimate state = estimate_memory(resolved, parameters_of(shape, config, ranks), {.stage = stage});

  const double tokens = real(config.get<int64_t>("train_micro_batch_size_per_gpu").value() * model.context);
  // The fused attention saves its weights only up to 128 tokens. With dropout, LibTorch saves three tensors of that
  // size.
  const int64_t weight_copies = shape.attention_dropout > 0 ? 3 : static_cast<int64_t>(model.context <= 128);
  const double block_activations =
      tokens * real((8 * shape.width) + (2 * shape.inner) + (weight_copies * shape.heads * model.context));
  const bool recomputes = config.get<bool>("activation_checkpointing.enabled").value();
  const double activations = (recomputes ? block_activations + (tokens * real(shape.layers * shape.width))
                                         : block_activations * real(shape.layers)) *
                             real(bytes.compute);
  const double logits =
      std::min(tokens * real(shape.vocabulary), real(nn::FusedOptions().kept_logits)) * real(bytes.compute);
  constexpr double megabyte = 1U << 20U;
  return {
      runtime_megabytes + ((real(state.weights + state.gradients + state.optimizer) + activations + logits) / megabyte),
      real(state.disk) / megabyte};
}

}  // namespace drawbar::train
