#include "engine/units.hpp"

#include <ATen/core/grad_mode.h>

#include "base/access.hpp"
#include "engine/autograd.hpp"

namespace drawbar::engine {
namespace {

// The module that holds all of the parameters, or else the first of them.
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

std::shared_ptr<Units> Units::attach(const std::vector<Unit>& units, const Parameters& parameters, bool recomputes) {
  auto attached = std::make_shared<Units>();
  attached->recomputes_ = recomputes;
  for (const Unit& unit : units) {
    UnitState& state = Access::state_of(unit);
    if (state.engine.lock() == attached) continue;
    state.engine = attached;
    state.index = attached->entries_.size();
    std::vector<size_t> members;
    for (const at::Tensor& tensor : state.parameters) {
      const std::optional<size_t> index = parameters.index_of(tensor, "a unit");
      if (index && !state.of_inner_units.contains(tensor.unsafeGetTensorImpl())) members.push_back(*index);
    }
    std::ranges::sort(members);
    attached->entries_.push_back({name_for(members, parameters), members});
  }
  return attached;
}

void Units::run_within(size_t unit, const std::function<void()>& work) {
  listener_.enter(unit, false);
  ++running_;
  std::exception_ptr failure;
  try {
    work();
  } catch (...) {
    failure = std::current_exception();
  }
  --running_;
  // The first cause is the one to report.
  try {
    listener_.exit(unit);
  } catch (...) {
    if (!failure) throw;
  }
  if (failure) std::rethrow_exception(failure);
}

Unit::Tensors Units::run(size_t unit, const std::function<Unit::Tensors()>& work) {
  if (!listener_.enter) return work();
  Call call{unit, next_sequence_number(), 0};
  Unit::Tensors results;
  run_within(unit, [&] { results = work(); });
  call.ended = next_sequence_number();
  if (call.ended > call.began + 1) calls_.push_back(call);
  // These serve the program's own calls of torch::autograd::grad too, which the engine cannot prepare.
  const auto hook = [open = opener_of(call)](const at::Tensor& /*gradient*/) { open(); };
  for (const at::Tensor& result : results) {
    if (!result.defined() || !result.grad_fn()) continue;
    result.register_hook(hook);
    // After an in-place change to a view, backward goes straight to its base.
    if (result.is_view() && result._base().grad_fn()) at::Tensor(result._base()).register_hook(hook);
  }
  return results;
}

void Units::run_with(const std::vector<size_t>& parameters, const std::function<void()>& work) {
  std::function<void()> wrapped = work;
  std::unordered_set<size_t> wanted(parameters.begin(), parameters.end());
  for (size_t unit = 0; unit < entries_.size() && listener_.enter; ++unit) {
    const size_t before = wanted.size();
    for (const size_t index : entries_[unit].parameters) wanted.erase(index);
    if (wanted.size() < before) wrapped = [this, unit, inner = std::move(wrapped)] { run_within(unit, inner); };
  }
  wrapped();
}

void Units::prepare_backward(const Graph& graph) {
  for (const Call& call : calls_)
    graph.hook_last_node_between(call.began, call.ended, [open = opener_of(call)](auto& /*gradients*/) { open(); });
}

std::function<void()> Units::opener_of(const Call& call) {
  return [units = weak_from_this(), call] {
    if (const std::shared_ptr<Units> alive = units.lock()) alive->reach(call);
  };
}

// Autograd works from the latest operation to the earliest, so it is done with all calls that began after this one.
void Units::reach(const Call& call) {
  close_calls_from(call.ended);
  if (kept_open_.contains(call.unit) || std::ranges::count(in_backward_, call.began, &Call::began) > 0) return;
  listener_.enter(call.unit, true);
  at::GradMode::is_enabled() ? void(kept_open_.insert(call.unit)) : in_backward_.push_back(call);
}

void Units::close_calls_from(uint64_t time) {
  for (const Call& call : std::exchange(in_backward_, {}))
    call.began >= time ? listener_.exit(call.unit) : in_backward_.push_back(call);
}

void Units::close_finished() {
  if (running_ > 0) throw Error("backward, step and loading cannot run within a unit or with_whole; call them outside");
  close_calls_from(0);
}

void Units::close_all() {
  close_finished();
  for (const size_t unit : std::exchange(kept_open_, {})) listener_.exit(unit);
}

}  // namespace drawbar::engine
