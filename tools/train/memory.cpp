#include "train/memory.hpp"

#include "config/choice.hpp"
#include "drawbar/nn/fused_operations.hpp"
#include "host/optimizer.hpp"
#include "host/precision.hpp"

namespace drawbar::train {
namespace {

// LibTorch's own pages, and its kernels' scratch space.
constexpr double runtime_megabytes = 160;

// Bytes for one element of each.
struct Prices {
  double stored;
  double computed;
  double shown;  // a weight that the model can read
  double gradient;
  double state;  // with the master
};

Prices prices_of(const config::Settings& settings) {
  const drawbar_types types = host::Precision(settings.precision).types({DRAWBAR_CPU, 0});
  const auto bytes = [](drawbar_type type) { return static_cast<double>(drawbar_type_bytes(type)); };
  double slots = 0;
  const host::Optimizer optimizer(settings.optimizer.value());
  constexpr std::array<int64_t, 2> shape{1024, 1024};
  const drawbar_needs needs =
      optimizer.needs({sizeof(drawbar_parameter), "weight", shape.data(), 2, shape[0] * shape[1]});
  for (size_t slot = 0; slot < optimizer.slots().size(); ++slot)
    slots += optimizer.slots()[slot].extent == DRAWBAR_PER_ELEMENT && host::uses_slot(needs, slot) ? 1 : 0;
  return {bytes(types.weight), bytes(types.compute),
          bytes(types.weight) + (types.compute != types.weight ? bytes(types.compute) : 0), bytes(types.accumulation),
          4 * (slots + (types.weight != DRAWBAR_FP32 ? 1 : 0))};
}

}  // namespace

double estimate_megabytes(const ModelSource& model, const config::Settings& settings, int ranks, int stage) {
  const ModelShape& shape = model.shape;
  const Prices price = prices_of(settings);
  const auto real = [](int64_t number) { return static_cast<double>(number); };
  const double table = real(shape.vocabulary * shape.width);
  const double mlp = real(2 * shape.width * shape.inner);
  const double block = real(4 * shape.width * shape.width) + mlp;
  const config::Json moe = shape.experts > 0 ? config::to_json(settings.moe.value())["params"] : config::Json::object();
  const double ep_size = moe.value("ep_size", 1.0);
  const double more_experts = real(shape.layers / 2) * mlp * (moe.value("num_experts", 1.0) - 1);
  const double dense = table + real(shape.context * shape.width) + (real(shape.layers) * block);
  const double held = dense + (more_experts / ep_size);
  const double share = (dense + more_experts) / ranks;

  const double weights =
      stage < 3 ? held * price.shown : (share * price.stored) + ((table + (2 * block)) * price.shown);
  const double gradients = (stage < 2 ? held : share) * price.gradient;
  const double state = (stage < 1 ? held : share) * price.state;

  const double tokens = real(settings.batch.micro * model.context);
  // Attention keeps its weights if they are one block, and with dropout, LibTorch keeps three tensors of that size.
  const int64_t weight_copies = shape.attention_dropout > 0 ? 3 : static_cast<int64_t>(model.context <= 128);
  const double block_activations =
      tokens * real((8 * shape.width) + (2 * shape.inner) + (weight_copies * shape.heads * model.context));
  const double activations = (settings.recomputes ? block_activations + (tokens * real(shape.layers * shape.width))
                                                  : block_activations * real(shape.layers)) *
                             price.computed;
  // The logits that are kept, and the token table's gradient.
  const double head =
      (std::min(tokens * real(shape.vocabulary), real(nn::FusedOptions().kept_logits)) + table) * price.computed;
  return runtime_megabytes + ((weights + gradients + state + activations + head) / (1U << 20U));
}

}  // namespace drawbar::train
