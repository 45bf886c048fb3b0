#include "torch/recompute.hpp"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/custom_function.h>

#include <numeric>

#include "machine/random_state.hpp"
#include "torch/graph.hpp"

namespace drawbar::nn {
namespace {

using Tensors = Unit::Tensors;
using torch::autograd::AutogradContext;

struct AutocastState {
  static constexpr std::array devices{at::kCPU, at::kCUDA};

  static AutocastState current() {
    AutocastState state;
    for (size_t i = 0; i < devices.size(); ++i)
      state.by_device.at(i) = {at::autocast::is_autocast_enabled(devices.at(i)),
                               at::autocast::get_autocast_dtype(devices.at(i))};
    return state;
  }

  void restore() const {
    for (size_t i = 0; i < devices.size(); ++i) {
      at::autocast::set_autocast_enabled(devices.at(i), by_device.at(i).first);
      at::autocast::set_autocast_dtype(devices.at(i), by_device.at(i).second);
    }
    at::autocast::set_autocast_cache_enabled(caches);
  }

  std::array<std::pair<bool, at::ScalarType>, devices.size()> by_device{};
  bool caches = at::autocast::is_autocast_cache_enabled();
};

struct SavedCall : torch::CustomClassHolder {
  std::shared_ptr<const engine::UnitState> unit;
  Unit::Work work;
  size_t input_count = 0;
  // Placeholders, without values, for all that needs a gradient: inputs, parameters, and what `work` has captured.
  Tensors sources;
  std::vector<machine::RandomState> random_states = machine::random_states();
  AutocastState autocast = AutocastState::current();

  Tensors run(const Tensors& inputs) const {
    const auto restore = c10::make_scope_exit([before = AutocastState::current()] { before.restore(); });
    autocast.restore();
    // A cached cast would make the two runs' graphs differ.
    at::autocast::set_autocast_cache_enabled(false);
    const at::AutoGradMode with_gradients(true);
    Tensors results = work(inputs);
    // The alias gives each result an autograd node from this run, even if the result is one of the inputs.
    for (at::Tensor& result : results) {
      if (result.requires_grad()) result = result.layout() == at::kStrided ? result.alias() : result.clone();
    }
    return results;
  }

  // Recomputes the forward, and returns a gradient for each source.
  Tensors gradients(const Tensors& inputs, const Tensors& result_gradients) const {
    const uint64_t began = engine::next_sequence_number();
    const Tensors results = [&] {
      const machine::RandomReplay replay(random_states);
      return run(inputs);
    }();
    Tensors roots;
    Tensors root_gradients;
    for (size_t i = 0; i < results.size(); ++i) {
      if (!results[i].requires_grad() || !result_gradients.at(i).defined()) continue;
      roots.push_back(results[i]);
      root_gradients.push_back(result_gradients[i]);
    }
    if (roots.empty()) return Tensors(sources.size());
    const Subgraph rerun(roots, began);
    if (const std::shared_ptr<engine::Units> units = unit->engine.lock()) units->prepare_backward(rerun.graph());
    if (std::optional<Tensors> found = rerun.gradients(sources, root_gradients)) return std::move(*found);
    throw Error(
        "a recomputed unit uses other tensors in its second run than in its first; capture them by value, or make them "
        "inputs");
  }
};

// The tensors of the original forward. Wrapping them in a struct hides them from autograd.
struct FirstRun {
  Tensors inputs;
  Tensors results;
};

// The parameters are sources too, so that their gradients arrive in the outer backward, once each, as any others do.
struct Recomputation : torch::autograd::Function<Recomputation> {
  static Tensors forward(AutogradContext* context, at::TensorList /*sources*/,
                         const c10::intrusive_ptr<SavedCall>& saved_call, const FirstRun& first) {
    // The parameters are saved too, so that autograd refuses the graph once they have changed.
    Tensors saved = first.inputs;
    saved.insert(saved.end(), saved_call->unit->parameters.begin(), saved_call->unit->parameters.end());
    context->save_for_backward(saved);
    context->saved_data["saved_call"] = c10::IValue::make_capsule(saved_call);
    context->set_materialize_grads(false);
    Tensors results;
    Tensors constants;
    for (const at::Tensor& result : first.results) {
      results.push_back(result.detach());
      if (!result.requires_grad()) constants.push_back(results.back());
    }
    context->mark_non_differentiable(constants);
    return results;
  }

  static Tensors backward(AutogradContext* context, const Tensors& result_gradients) {
    const auto saved_call =
        c10::static_intrusive_pointer_cast<SavedCall>(context->saved_data["saved_call"].toCapsule());
    const Tensors& buffers = saved_call->unit->buffers;
    Tensors inputs = context->get_saved_variables();
    inputs.resize(saved_call->input_count);
    Tensors buffers_before(buffers.size());
    std::ranges::transform(buffers, buffers_before.begin(), [](const at::Tensor& buffer) { return buffer.clone(); });

    Tensors gradients = saved_call->gradients(inputs, result_gradients);
    // Restore the buffers without bumping their version, since an earlier call may have saved the same buffer.
    for (size_t i = 0; i < buffers.size(); ++i) buffers[i].variable_data().copy_(buffers_before[i]);
    gradients.resize(gradients.size() + 2);  // none for the last two arguments of `forward`
    return gradients;
  }
};

}  // namespace

Tensors run_with_recomputation(std::shared_ptr<const engine::UnitState> unit, Unit::Work work, const Tensors& inputs) {
  const auto saved_call = c10::make_intrusive<SavedCall>();
  saved_call->unit = std::move(unit);
  saved_call->work = std::move(work);
  saved_call->input_count = inputs.size();
  const auto versions = [&] {
    return std::accumulate(inputs.begin(), inputs.end(), int64_t{0}, [](int64_t sum, const at::Tensor& input) {
      return sum + (input.defined() ? input._version() : 0);
    });
  };
  const int64_t versions_before = versions();
  // A view whose base has changed gets its node when it is first asked for, and that node is not this run's.
  for (const at::Tensor& input : inputs) {
    if (input.defined()) input.grad_fn();
  }
  const uint64_t began = engine::next_sequence_number();
  // The first run records a graph too. That reveals the sources, and keeps a tensor differentiable if it leaves the
  // unit by another way, such as a loss kept in a member.
  const FirstRun first{inputs, saved_call->run(inputs)};
  if (versions() != versions_before)
    throw Error("a recomputed unit changes its input in place, so it cannot run again; let it work on a copy");
  saved_call->sources = Subgraph(first.results, began).inputs();
  if (saved_call->sources.empty()) return first.results;
  return Recomputation::apply(at::TensorList(saved_call->sources), saved_call, first);
}

}  // namespace drawbar::nn
