#include "engine/units.hpp"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/from_blob.h>

#include "base/access.hpp"
#include "engine/autograd.hpp"
#include "tensor/messages.hpp"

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

std::shared_ptr<Units> Units::attach(const std::vector<Unit>& units, Parameters& parameters, bool recomputes) {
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

void Units::start(Turns& turns, const ProcessGroup& world) {
  turns_ = &turns;
  // The ranks may have different numbers of units.
  std::vector<int64_t> flags(static_cast<size_t>(tensor::largest_of(world, std::ssize(entries_), "units")));
  std::ranges::transform(entries_, flags.begin(), [&](const Entry& entry) {
    return std::ranges::count_if(entry.parameters, [&](size_t index) {
      return (*parameters_)[index].is_sharded() && (*parameters_)[index].local().replicas->size() > 1;
    });
  });
  world.all_reduce(at::from_blob(flags.data(), {std::ssize(flags)}, at::kLong), Reduction::max, "sharded units");
  for (size_t unit = 0; unit < entries_.size(); ++unit) entries_[unit].takes_turns = flags[unit] != 0;
  take_turns_ = std::ranges::count(flags, 0) < std::ssize(flags);
  // Of the units that the ranks wish for, forward takes the first and backward the last.
  turns.serve_with(Turn::Kind::unit_forward, [this](int64_t unit) { serve(static_cast<size_t>(unit), false); });
  turns.serve_with(Turn::Kind::unit_backward, [this](int64_t unit) { serve(static_cast<size_t>(-unit), true); });
}

void Units::end_pass() {
  if (!is_autograd_running()) close_finished();
  if (take_turns_) turns_->take({Turn::Kind::pass_end});
}

void Units::gather(size_t unit, bool in_backward) const {
  for (const Listener& listener : listeners_) listener.enter(unit, in_backward);
}

void Units::reshard(size_t unit) const {
  for (const Listener& listener : listeners_) listener.exit(unit);
  // No round may be in flight if the program ends here.
  if (entries_[unit].takes_turns) turns_->is_unanimous();
}

void Units::serve(size_t unit, bool in_backward) {
  if (unit >= entries_.size()) return;
  // The other ranks gather this rank's shards, which must have what the program has written.
  const bool is_held = entries_[unit].holders > 0;
  if (is_held) watcher_.closing(unit, Use::service);
  gather(unit, in_backward);
  if (!is_held) watcher_.opened(unit, Use::service);
  reshard(unit);
}

void Units::open(size_t unit, Use use, const std::string& subject) {
  Entry& entry = entries_[unit];
  const auto number = static_cast<int64_t>(unit);
  // A forward that runs during backward is a recomputation, and so a part of that.
  const bool in_backward = use != Use::loan && is_autograd_running();
  const Turn wish = in_backward ? Turn{Turn::Kind::unit_backward, -number} : Turn{Turn::Kind::unit_forward, number};
  if (entry.holders == 0) {
    if (entry.takes_turns) turns_->take(wish, subject);
    gather(unit, in_backward);
    watcher_.opened(unit, use);
  }
  ++entry.holders;
  for (size_t i = 0; i < entry.parameters.size() && use != Use::loan; ++i) (*parameters_)[entry.parameters[i]].open();
}

void Units::close(size_t unit, Use use) {
  Entry& entry = entries_[unit];
  if (entry.holders == 1) watcher_.closing(unit, use);
  for (size_t i = 0; i < entry.parameters.size() && use != Use::loan; ++i) (*parameters_)[entry.parameters[i]].close();
  if (--entry.holders == 0) reshard(unit);
}

uint64_t Units::enter(size_t unit) {
  if (listeners_.empty()) return 0;
  watcher_.end_loans();
  open(unit, Use::forward);
  ++running_;
  return next_sequence_number();
}

void Units::leave(size_t unit) {
  if (listeners_.empty()) return;
  --running_;
  watcher_.end_loans();
  close(unit, Use::forward);
}

Unit::Tensors Units::leave(size_t unit, uint64_t began, Unit::Tensors results) {
  if (listeners_.empty()) return results;
  for (at::Tensor& result : results) {
    const auto is_source = [&](size_t index) { return tensor::share_storage(result, (*parameters_)[index].tensor()); };
    // A result that is a view of a weight would lose its values when the weight is resharded.
    if (std::ranges::any_of(entries_[unit].parameters, is_source)) result = result.clone();
  }
  const Call call{unit, began, next_sequence_number()};
  leave(unit);
  if (call.ended > call.began + 1) calls_.push_back(call);
  // These hooks also fire in the program's own torch::autograd::grad, whose graph the engine never sees.
  const auto hook = [opener = opener_of(call)](const at::Tensor& /*gradient*/) { call_from_torch(opener); };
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
  watcher_.end_loans();
  close_calls(call.ended);
  if (kept_open_.contains(call.unit) || std::ranges::count(in_backward_, call.began, &Call::began) > 0) return;
  open(call.unit, Use::backward);
  if (at::GradMode::is_enabled()) return void(kept_open_.insert(call.unit));
  in_backward_.push_back(call);
  // The unit is resharded when this backward ends. Nothing else would do that if the backward is nested, as it is in
  // PyTorch's reentrant checkpointing.
  at_end_of_backward([units = weak_from_this(), time = call.began] {
    if (const std::shared_ptr<Units> alive = units.lock()) alive->close_calls(time, time);
  });
}

void Units::close_calls(uint64_t first_time, uint64_t last_time) {
  for (const Call& call : std::exchange(in_backward_, {})) {
    const bool is_due = call.began >= first_time && call.began <= last_time;
    is_due ? close(call.unit, Use::backward) : in_backward_.push_back(call);
  }
}

void Units::close_finished() {
  watcher_.end_loans();
  close_calls(0);
}

void Units::close_all() {
  close_finished();
  for (const size_t unit : std::exchange(kept_open_, {})) close(unit, Use::backward);
}

void Units::refuse_if_running() const {
  if (is_running())
    throw Error("a step, a save or a load cannot run within a unit, or while parameters are gathered; call it outside");
}

}  // namespace drawbar::engine
