#include "train/memory.hpp"

#include "train/gpt.hpp"

namespace drawbar::train {
namespace {

// LibTorch's own pages, and its kernels' scratch space.
constexpr double runtime_megabytes = 160;

}  // namespace

StateBytes state_bytes_of(const ModelShape& shape, const ResolvedConfig& resolved) {
  ModelShape dense = shape;
  dense.experts = 0;
  const Gpt model(dense, Config::parse("{}"));
  StateBytes all;
  for (const auto& [name, tensor] : model.tensors().parameters) {
    const StateBytes own = resolved.state_bytes(name, tensor.sizes().vec());
    all = {all.sharded + own.sharded, all.replicated + own.replicated, std::max(all.gathered, own.gathered),
           all.saved + own.saved};
  }
  return all;
}

double estimate_megabytes(const ModelSource& model, const ResolvedConfig& resolved, int ranks, int stage) {
  const ModelShape& shape = model.shape;
  const Config config = resolved.config();
  const ParameterBytes bytes = resolved.parameter_bytes();
  const auto real = [](int64_t number) { return static_cast<double>(number); };
  const double gathered_bytes = real(bytes.weight + (bytes.compute != bytes.weight ? bytes.compute : 0));
  const double table = real(shape.vocabulary * shape.width);
  const double mlp = real(2 * shape.width * shape.inner);
  const double block = real(4 * shape.width * shape.width) + mlp;
  const auto moe_option = [&](const char* key) { return shape.experts > 0 ? config.get<double>(key).value_or(1) : 1; };
  const double ep_size = moe_option("moe.ep_size");
  const double more_experts = real(shape.layers / 2) * mlp * (moe_option("moe.num_experts") - 1);
  const double dense = table + real(shape.context * shape.width) + (real(shape.layers) * block);
  const double held = dense + (more_experts / ep_size);
  const double share = (dense + more_experts) / ranks;

  const double weights =
      stage < 3 ? held * gathered_bytes : (share * real(bytes.weight)) + ((table + (2 * block)) * gathered_bytes);
  const double gradients = (stage < 2 ? held : share) * real(bytes.gradient);
  const StateBytes of_dense = state_bytes_of(shape, resolved);
  // The slots of whole tensors are shared out at every stage. Beside them, a plugin has copies of its own.
  const double state = ((stage < 1 && of_dense.gathered == 0 ? held : share) / dense * real(of_dense.sharded)) +
                       (held / dense * real(of_dense.replicated)) + (2 * real(of_dense.gathered));

  const double tokens = real(config.get<int64_t>("train_micro_batch_size_per_gpu").value() * model.context);
  // Attention keeps its weights if they are one block, and with dropout, LibTorch keeps three tensors of that size.
  const int64_t weight_copies = shape.attention_dropout > 0 ? 3 : static_cast<int64_t>(model.context <= 128);
  const double block_activations =
      tokens * real((8 * shape.width) + (2 * shape.inner) + (weight_copies * shape.heads * model.context));
  const bool recomputes = config.get<bool>("activation_checkpointing.enabled").value();
  const double activations = (recomputes ? block_activations + (tokens * real(shape.layers * shape.width))
                                         : block_activations * real(shape.layers)) *
                             real(bytes.compute);
  // The logits that are kept, and the token table's gradient.
  const double head =
      (std::min(tokens * real(shape.vocabulary), real(nn::FusedOptions().kept_logits)) + table) * real(bytes.compute);
  return runtime_megabytes + ((weights + gradients + state + activations + head) / (1U << 20U));
}

}  // namespace drawbar::train
