#include "engine/units.hpp"

#include <ATen/core/grad_mode.h>

#include "base/access.hpp"
#include "engine/autograd.hpp"

namespace drawbar::engine {
namespace {

// Names a unit after the module that holds all of its parameters, or else after its first parameter.
std::string name_for(const std::vector<size_t>& members, const Parameters& parameters) {
  if (members.empty()) return "";
  const std::string& first = parameters[members[0]].name();
  std::string_view shared = first;
  for (const size_t index : members)
    shared = {shared.begin(), std::ranges::mismatch(shared, parameters[index].name()).in1};
  const size_t dot = shared.rfind('.');
  return dot == std::string_view::npos ? first : first.substr(0, dot);
}

}  // namespace

std::unordered_set<const c10::TensorImpl*> tensors_in(const std::vector<Unit>& units) {
  std::unordered_set<const c10::TensorImpl*> tensors;
  for (const Unit& unit : units) {
    for (const at::Tensor& tensor : Access::state_of(unit).parameters) tensors.insert(tensor.unsafeGetTensorImpl());
  }
  return tensors;
}

std::shared_ptr<Units> Units::attach(const std::vector<Unit>& units, const Parameters& parameters, bool recomputes) {
  auto attached = std::make_shared<Units>();
  attached->parameters_ = &parameters;
  attached->recomputes_ = recomputes;
  for (const Unit& unit : units) {
    UnitState& state = Access::state_of(unit);
    if (state.engine.lock() == attached) continue;
    state.engine = attached;
    state.index = attached->entries_.size();
    std::vector<size_t> members;
    for (const at::Tensor& tensor : state.parameters) {
      const std::optional<size_t> index = parameters.index_with_frozen(tensor, "a unit");
      if (index && !state.of_inner_units.contains(tensor.unsafeGetTensorImpl())) members.push_back(*index);
    }
    std::ranges::sort(members);
    attached->entries_.push_back({name_for(members, parameters), members});
  }
  return attached;
}

void Units::open(size_t unit, bool in_backward) const {
  for (const Listener& listener : listeners_) listener.enter(unit, in_backward);
}

void Units::close(size_t unit) const {
  for (const Listener& listener : listeners_) listener.exit(unit);
}

uint64_t Units::enter(size_t unit) {
  if (listeners_.empty()) return 0;
  open(unit, false);
  ++running_;
  return next_sequence_number();
}

void Units::leave(size_t unit) {
  if (listeners_.empty()) return;
  --running_;
  std::ranges::for_each(entries_[unit].parameters, sync_);
  close(unit);
}

Unit::Tensors Units::leave(size_t unit, uint64_t began, Unit::Tensors results) {
  if (listeners_.empty()) return results;
  for (at::Tensor& result : results) {
    const auto is_source = [&](size_t index) { return result.is_alias_of((*parameters_)[index].tensor()); };
    // A result that is a view of a weight would lose its values when the weight is resharded.
    if (result.defined() && result.has_storage() && std::ranges::any_of(entries_[unit].parameters, is_source))
      result = result.clone();
  }
  const Call call{unit, began, next_sequence_number()};
  leave(unit);
  if (call.ended > call.began + 1) calls_.push_back(call);
  // These hooks also fire in the program's own torch::autograd::grad, whose graph the engine never sees.
  const auto hook = [opener = opener_of(call)](const at::Tensor& /*gradient*/) { opener(); };
  for (const at::Tensor& result : results) {
    if (!has_node_after(result, began)) continue;
    result.register_hook(hook);
    // After an in-place change to a view, backward goes straight to its base.
    if (result.is_view() && has_node_after(at::Tensor(result._base()), began))
      at::Tensor(result._base()).register_hook(hook);
  }
  return results;
}

void Units::prepare_backward(const Graph& graph) {
  for (const Call& call : calls_)
    graph.hook_last_node_between(call.began, call.ended, [opener = opener_of(call)](auto& /*gradients*/) { opener(); });
}

std::function<void()> Units::opener_of(const Call& call) {
  return [units = weak_from_this(), call] {
    if (const std::shared_ptr<Units> alive = units.lock()) alive->reach(call);
  };
}

// Autograd works from the latest operation to the earliest, so it is done with all calls that began after this one.
void Units::reach(const Call& call) {
  close_calls(call.ended);
  if (kept_open_.contains(call.unit) || std::ranges::count(in_backward_, call.began, &Call::began) > 0) return;
  open(call.unit, true);
  if (at::GradMode::is_enabled()) return void(kept_open_.insert(call.unit));
  in_backward_.push_back(call);
  // The unit is resharded when this backward ends. Nothing else would do that if the backward is nested, as it is in
  // PyTorch's reentrant checkpointing.
  at_end_of_backward([units = shared_from_this(), time = call.began] { units->close_calls(time, time); });
}

void Units::close_calls(uint64_t first_time, uint64_t last_time) {
  for (const Call& call : std::exchange(in_backward_, {}))
    call.began >= first_time&& call.began <= last_time ? close(call.unit) : in_backward_.push_back(call);
}

void Units::close_finished() {
  if (running_ > 0)
    throw Error(
        "backward, step and loading cannot run within a unit, or while parameters are gathered; call them outside");
  close_calls(0);
}

void Units::close_all() {
  close_finished();
  for (const size_t unit : std::exchange(kept_open_, {})) close(unit);
}

}  // namespace drawbar::engine
