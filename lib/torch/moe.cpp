#include "drawbar/nn/moe.hpp"

#include <set>

#include "base/access.hpp"
#include "config/settings.hpp"
#include "layer/runner.hpp"

namespace drawbar::nn {
namespace {

const host::Option& option(const Layer& layer, const char* name) {
  const host::Option* found = host::find_option(Access::runner_of(layer).choice().options, name);
  if (found == nullptr) throw Error(std::string("the layer plugin moe has no option ") + name);
  return *found;
}

int64_t count_option(const Layer& layer, const char* name) {
  return option(layer, name).is_set ? static_cast<int64_t>(option(layer, name).number) : 1;
}

// Pads the expert's rows to a multiple. LibTorch compiles a bf16 matmul for each new size, which costs more than a few
// extra rows.
at::Tensor run_at_round_size(const Expert& expert, const at::Tensor& rows, int64_t multiple) {
  const int64_t count = rows.size(0);
  const int64_t missing = (multiple - (count % multiple)) % multiple;
  if (!rows.is_cpu() || rows.scalar_type() != at::kBFloat16 || missing == 0 || missing > count / 8)
    return expert.forward(rows);
  return expert.forward(at::cat({rows, rows.detach().narrow(0, 0, missing)})).narrow(0, 0, count);
}

}  // namespace

MoEImpl::MoEImpl(int64_t width, const ExpertSource& source, const Config& config, const std::string& params,
                 const ModelParallel& layout)
    : layer_(config, "moe", params) {
  const int64_t experts = count_option(layer_, "num_experts");
  const int64_t ranks = count_option(layer_, "ep_size");
  if (const auto fault = config::expert_split_fault(ranks, experts, layout.data_size()))
    throw InputError(Access::runner_of(layer_).choice().origin + ": " + *fault);
  const int64_t place = layout.data_rank() % ranks;
  const std::vector<int> candidates = layout.data_members();
  const auto first = candidates.begin() + (layout.data_rank() - place);
  layer_.spread_over({first, first + ranks}, layout);

  gate_ = register_module("gate", torch::nn::Linear(torch::nn::LinearOptions(width, experts).bias(false)));
  const auto own = register_module("experts", std::make_shared<torch::nn::Module>("Experts"));
  // Weak references keep the addresses unique, without keeping other ranks' experts alive.
  std::set<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> seen;
  const auto make_apart = [&] {
    Expert expert = source();
    decltype(seen) tensors;
    for (const at::Tensor& tensor : expert.module->parameters()) tensors.emplace(tensor.getIntrusivePtr());
    seen.merge(tensors);
    if (!tensors.empty())
      throw InputError("two experts share a parameter, which ranks could not keep equal; apply it outside the layer");
    return expert;
  };
  for (int64_t number = 0; number < experts; ++number) {
    const Expert expert = make_apart();
    if (number / (experts / ranks) != place) continue;
    own->register_module(std::to_string(number), experts_.emplace_back(expert).module);
  }
  if (option(layer_, "use_residual").number == 0) return;
  register_module("mlp", residual_.emplace(make_apart()).module);
  blend_ = register_module("coefficient", torch::nn::Linear(width, 2));
}

MoEOutput MoEImpl::forward(const at::Tensor& tokens, const at::Tensor& used) {
  const at::Tensor rows = tokens.dim() == 1 ? tokens.unsqueeze(0) : tokens.flatten(0, -2);
  at::Tensor seen = rows.to(at::kFloat);
  constexpr double jitter = 0.01;
  if (is_training() && option(layer_, "noisy_gate_policy").text == "Jitter")
    seen = seen.mul(at::empty_like(seen).uniform_(1 - jitter, 1 + jitter));
  // Routing runs on the CPU, which needs the token counts to size the all-to-all.
  const at::Tensor logits = at::linear(seen, gate_->weight.to(at::kFloat)).cpu();

  const std::vector<at::Tensor> routed =
      layer_.apply("route", {logits, used.defined() ? used.ne(0).to(at::kCPU, at::kLong) : used}, is_training());
  const at::Tensor& plan = routed[0];
  const at::Tensor& weights = routed[1];
  // Every expert runs, even on no tokens, so that all ranks join the exchange in backward.
  std::vector<at::Tensor> results{plan, weights};
  for (size_t i = 0; const at::Tensor& share : layer_.apply("dispatch", {plan, rows, weights}))
    results.push_back(run_at_round_size(experts_[i++], share, count_option(layer_, "row_multiple")));
  at::Tensor output = layer_.apply("combine", results)[0];

  if (residual_) {
    const at::Tensor blend = blend_(rows).softmax(-1);
    output = output.mul(blend.narrow(1, 0, 1)).addcmul(residual_->forward(rows), blend.narrow(1, 1, 1));
  }
  std::vector<int64_t> shape = tokens.sizes().vec();
  shape.back() = output.size(1);
  return {output.view(shape), routed[2].to(output.device()), routed[3],
          routed[3].sum().item<int64_t>() - weights.numel()};
}

double MoEImpl::aux_loss_weight() const { return option(layer_, "aux_loss_weight").number; }

void MoEImpl::describe(NamedTensors& model) const {
  model.layers.push_back(layer_);
  for (const Expert& expert : experts_) {
    for (const auto& tensors : {expert.module->parameters(), expert.module->buffers()}) {
      for (const at::Tensor& tensor : tensors) model.parts.push_back({tensor});
    }
  }
}

}  // namespace drawbar::nn
