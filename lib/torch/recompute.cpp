#include "torch/recompute.hpp"

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <numeric>

#include "engine/gradient_hooks.hpp"
#include "tensor/random_state.hpp"

namespace drawbar::nn {
namespace {

using Tensors = Unit::Tensors;
using torch::autograd::AutogradContext;

struct SavedCall : torch::CustomClassHolder {
  std::shared_ptr<const engine::UnitState> unit;
  Unit::Work work;
  std::vector<bool> is_present;  // of the inputs
  std::vector<tensor::RandomState> random_states = tensor::random_states();
  Tensors first_results;  // until they are handed on

  Tensors run(at::TensorList present) const {
    Tensors inputs;
    for (size_t next = 0; const bool is_there : is_present) inputs.push_back(is_there ? present[next++] : at::Tensor());
    return work(inputs);
  }
};

// One for each of `sources`.
Tensors gradients_of(const Tensors& results, const Tensors& result_gradients, const Tensors& sources) {
  Tensors roots;
  Tensors root_gradients;
  for (size_t i = 0; i < results.size(); ++i) {
    if (!results[i].requires_grad() || !result_gradients.at(i).defined()) continue;
    roots.push_back(results[i]);
    root_gradients.push_back(result_gradients[i]);
  }
  Tensors gradients(sources.size());
  if (roots.empty()) return gradients;
  Tensors wanted;
  std::ranges::copy_if(sources, std::back_inserter(wanted), &at::Tensor::requires_grad);
  const Tensors found = torch::autograd::grad(roots, wanted, root_gradients, false, false, true);
  for (size_t i = 0, next = 0; i < sources.size(); ++i) {
    if (sources[i].requires_grad()) gradients[i] = found[next++];
  }
  return gradients;
}

// The parameters are inputs too, so that their gradients arrive in the outer backward, once each, as any others do.
struct Recomputation : torch::autograd::Function<Recomputation> {
  static Tensors forward(AutogradContext* context, at::TensorList sources,
                         const c10::intrusive_ptr<SavedCall>& saved_call) {
    context->save_for_backward(sources.vec());
    context->saved_data["saved_call"] = c10::IValue::make_capsule(saved_call);
    context->set_materialize_grads(false);
    Tensors results;
    Tensors constants;
    for (const at::Tensor& result : std::exchange(saved_call->first_results, {})) {
      results.push_back(result.detach());
      if (!result.requires_grad()) constants.push_back(results.back());
    }
    context->mark_non_differentiable(constants);
    return results;
  }

  static Tensors backward(AutogradContext* context, const Tensors& result_gradients) {
    if (at::GradMode::is_enabled()) throw Error("a recomputed unit has no second derivative; leave create_graph off");
    const auto saved_call =
        c10::static_intrusive_pointer_cast<SavedCall>(context->saved_data["saved_call"].toCapsule());
    const engine::UnitState& unit = *saved_call->unit;
    Tensors sources = context->get_saved_variables();
    sources.resize(sources.size() - unit.parameters.size());
    for (at::Tensor& input : sources) input = input.detach().requires_grad_(input.requires_grad());
    Tensors buffers_before(unit.buffers.size());
    std::ranges::transform(unit.buffers, buffers_before.begin(),
                           [](const at::Tensor& buffer) { return buffer.clone(); });

    const Tensors results = [&] {
      const tensor::RandomReplay replay(saved_call->random_states);
      const at::AutoGradMode with_gradients(true);
      return saved_call->run(sources);
    }();
    sources.insert(sources.end(), unit.parameters.begin(), unit.parameters.end());
    Tensors gradients = gradients_of(results, result_gradients, sources);
    // Behind autograd's back, since an earlier call may have saved the same buffer.
    for (size_t i = 0; i < unit.buffers.size(); ++i) unit.buffers[i].variable_data().copy_(buffers_before[i]);
    gradients.emplace_back();
    return gradients;
  }
};

}  // namespace

Tensors run_with_recomputation(std::shared_ptr<const engine::UnitState> unit, Unit::Work work, const Tensors& inputs) {
  const auto saved_call = c10::make_intrusive<SavedCall>();
  saved_call->unit = std::move(unit);
  saved_call->work = std::move(work);
  Tensors sources;
  for (const at::Tensor& input : inputs) {
    saved_call->is_present.push_back(input.defined());
    if (input.defined()) sources.push_back(input);
  }
  const auto versions = [&] {
    return std::accumulate(sources.begin(), sources.end(), int64_t{0},
                           [](int64_t sum, const at::Tensor& input) { return sum + input._version(); });
  };
  const int64_t versions_before = versions();
  // With gradients, so that a tensor which leaves by another way, such as a loss kept in a member, still has its own.
  saved_call->first_results = saved_call->run(sources);
  if (versions() != versions_before)
    throw Error("a recomputed unit changes its input in place, so it cannot run again; let it work on a copy");
  sources.insert(sources.end(), saved_call->unit->parameters.begin(), saved_call->unit->parameters.end());
  if (engine::depends_on_more_than(saved_call->first_results, sources))
    throw Error(
        "a recomputed unit uses a tensor that needs a gradient, but is neither an input nor one of its parameters; "
        "make it one");
  return Recomputation::apply(at::TensorList(sources), saved_call);
}

}  // namespace drawbar::nn
