#include "engine/backward.hpp"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>

#include <atomic>
#include <bit>
#include <mutex>
#include <numeric>

#include "drawbar/util/log.hpp"
#include "tensor/device.hpp"
#include "tensor/messages.hpp"

namespace drawbar::engine {
namespace {

using Kind = Turn::Kind;

// The engine whose `run` is under way on this thread, and the factor that it has multiplied the mean loss by.
struct Driver {
  const Backward* engine = nullptr;
  double loss_factor = 1;
};
thread_local Driver driver;

// The engines of this process that train something, the newest last.
std::mutex trainers_mutex;
std::vector<Backward*> all_trainers;
// The ranks agree on this once, since each one's garbage collector ends a dropped engine at a time of its own.
std::atomic<const Backward*> lone_trainer;

std::vector<Backward*> trainers() {
  const std::scoped_lock lock(trainers_mutex);
  return all_trainers;
}

int64_t ranks_in_mean(const StepSettings& settings) {
  const Batch& batch = settings.batch;
  return (settings.sums_over_ranks ? 1 : batch.global / batch.micro / batch.accumulation) * settings.ranks_per_sample;
}

}  // namespace

Backward::Backward(const StepSettings& settings, const host::Precision& precision, ShardedModel& model,
                   Accumulation& accumulation)
    : settings_(&settings),
      precision_(&precision),
      model_(&model),
      parameters_(&model.parameters()),
      sharding_(&model.sharding()),
      accumulation_(&accumulation),
      squares_(model.slices(), *parameters_),
      gradient_hooks_(
          *parameters_, [this](size_t index) { before_gradient(index); },
          [this](size_t index) { after_gradient(index); }) {
  bool has_fp16 = precision.loss_scale() != 1;
  for (size_t index = 0; index < parameters_->size(); ++index) {
    const drawbar_types& types = parameters_->types_of(index);
    has_fp16 = has_fp16 || types.weight == DRAWBAR_FP16 || types.accumulation == DRAWBAR_FP16 ||
               types.reduction == DRAWBAR_FP16;
    sums_in_16_bits_ = sums_in_16_bits_ || types.accumulation != DRAWBAR_FP32;
  }
  // A power of two adds no rounding.
  if (has_fp16) rank_divisor_ = static_cast<double>(std::bit_ceil(static_cast<uint64_t>(ranks_in_mean(settings))));

  model.turns().serve_with(Kind::backward_begin, [this](int64_t is_last) { begin_plugin(is_last != 0); });
  model.turns().serve_with(Kind::backward_end, [this](int64_t /*index*/) { sharding_->end_backward(); });
  model.turns().serve_with(Kind::running_backward, [this](int64_t is_last) {
    begin_plugin(is_last != 0);
    sharding_->end_backward();
  });
  // The plan that this one replaces has the same precision object, and is no other engine.
  const int64_t others = std::ranges::count_if(trainers(), [&](auto* one) { return one->precision_ != precision_; });
  const bool is_alone = tensor::largest_of(model.world(), others, "engines") == 0;
  const std::scoped_lock lock(trainers_mutex);
  if (parameters_->size() > 0) lone_trainer = is_alone ? this : nullptr;
  if (parameters_->size() > 0) all_trainers.push_back(this);
}

Backward::~Backward() {
  const std::scoped_lock lock(trainers_mutex);
  std::erase(all_trainers, this);
}

double Backward::unit() const {
  return precision_->loss_scale() / (static_cast<double>(settings_->batch.accumulation) * rank_divisor_);
}

double Backward::to_mean() const {
  return scale_ * rank_divisor_ / (static_cast<double>(ranks_in_mean(*settings_)) * precision_->loss_scale());
}

void Backward::run(const at::Tensor& loss, bool is_divided, bool retains_graph) {
  if (!loss.defined() || loss.numel() != 1) throw Error("backward takes a loss of one element; take the mean first");
  if (!at::GradMode::is_enabled()) throw Error("backward was called while gradients are switched off");
  const auto micro_batches = static_cast<double>(settings_->batch.accumulation);
  const double loss_scale = precision_->loss_scale();
  const double extra = loss_scale == 1 ? 1 : loss_scale / rank_divisor_;
  const at::Tensor root = loss.to(at::kFloat).mul(is_divided ? extra : extra / micro_batches);
  Units& units = model_->units();
  if (units.has_calls()) units.prepare_backward(Graph({root}));
  // A tensor that no engine trains gets its gradient without the loss scale.
  const auto is_outside = [engines = trainers()](const at::Tensor& leaf) {
    return std::ranges::none_of(engines, [&](const Backward* one) { return one->parameters_->trains(leaf); });
  };
  const std::shared_ptr<void> unscaling = extra == 1 ? nullptr : Graph({root}).scale_leaves(1 / extra, is_outside);

  gradient_hooks_.renew();
  begin(extra / micro_batches, true);
  const auto running = std::make_shared<bool>();
  pass_.value().running = running;
  {
    // Backward runs on this thread, so that GPU and CPU operations come in the same order on all ranks.
    const auto restore = c10::make_scope_exit([state = c10::AutogradState::get_tls_state(), outer = driver] {
      c10::AutogradState::set_tls_state(state);
      driver = outer;
    });
    c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
    driver = {this, extra / micro_batches};
    // This is only a warning, since one rank's batch may rightly use no parameter.
    root.requires_grad() ? root.backward({}, retains_graph)
                         : util::warn("a loss does not depend on any parameter, so its gradients are zero");
  }
  end();
}

// A parameter that several engines train gives its gradient to the one that runs the backward, or else to the newest.
bool Backward::takes(size_t index) const {
  if (driver.engine == this) return true;
  const at::Tensor& tensor = (*parameters_)[index].tensor();
  const Backward* taker = this;
  for (const Backward* other : trainers()) {
    if (!other->parameters_->trains(tensor)) continue;
    taker = other;
    if (other == driver.engine) break;
  }
  return taker == this;
}

// Returns the scale of a loss whose backward the program runs itself.
double Backward::own_loss_scale() const {
  if (accumulation_->current().is_loss_scaled) return precision_->loss_scale();
  for (const Backward* other : trainers()) {
    if (other->accumulation_->current().is_loss_scaled) return other->precision_->loss_scale();
  }
  if (accumulation_->current().had_forward && precision_->loss_scale() != 1)
    throw Error("the loss has not been scaled; call engine.backward(loss), or engine.scale(loss).backward()");
  return precision_->loss_scale();
}

void Backward::before_gradient(size_t index) {
  if (!takes(index)) return hooks_.make_way();
  if (!pass_ || pass_->running.expired()) {
    // Two engines' collectives must not interleave, and a program may run many backwards for one micro-batch. So only
    // the first backward of a lone engine is shared.
    const bool may_share = lone_trainer == this && !accumulation_->current().has_gradients;
    begin(driver.engine != nullptr ? driver.loss_factor : own_loss_scale(), may_share);
    pass_.value().running = at_end_of_outermost_backward([self = std::weak_ptr(self_)] {
      if (const auto alive = self.lock()) (*alive)->end();
    });
    for (Backward* other : trainers()) {
      if (other != this && other->pass_ && !other->pass_->running.expired())
        other->pass_->is_joint = pass_->is_joint = true;
    }
  }
  pass_.value().accumulating = index;
}

void Backward::after_gradient(size_t index) {
  if (!pass_ || !takes(index)) return;
  const at::NoGradGuard no_gradients;
  pass_->accumulating.reset();
  at::Tensor gradient = std::exchange((*parameters_)[index].tensor().mutable_grad(), {});
  if (!gradient.defined()) return;
  if (pass_->factor != 1 || gradient.requires_grad()) gradient = gradient.mul(pass_->factor);
  sharding_->add_gradient(index, gradient);
}

void Backward::begin(double loss_factor, bool may_share) {
  const at::NoGradGuard no_gradients;
  if (pass_ && !pass_->running.expired())
    throw Error("backward was called within a backward; call the loss's own there");
  recover();
  refuse_if_spoiled();
  hooks_.before();
  if (!is_autograd_running()) model_->units().close_finished();
  // The plugin cannot end a backward while a unit is open.
  const bool shares = may_share && !model_->units().is_running();
  if (shares) {
    begin_sharing();
  } else if (!has_deferred_) {
    is_deferring_alone_ = !accumulation_->current().has_gradients && !sharding_->holds_gradients();
  }
  is_reduced_ = false;
  pass_ = Pass{unit() / loss_factor, shares};
}

void Backward::end() {
  const at::NoGradGuard no_gradients;
  const Pass pass = std::exchange(pass_, std::nullopt).value();
  const bool is_shared = pass.is_shared;
  is_deferring_alone_ = is_deferring_alone_ && pass.is_joint;
  has_gradients_ = true;
  has_deferred_ = !is_shared;
  is_shared ? end_sharing() : sharding_->keep_new();
  // A rank that went on could write to a weight that another's backward has yet to gather.
  if (!is_shared && !model_->units().is_running()) model_->units().end_pass();
  accumulation_->end_backward(is_shared);
  for (size_t index = 0; index < parameters_->size() && is_shared && settings_->requires_all_gradients; ++index) {
    const Parameter& parameter = (*parameters_)[index];
    if (parameter.step.was_used || !parameter.tensor().requires_grad()) continue;
    throw InputError("the parameter " + util::quote(parameter.name()) +
                     R"( got no gradient; to allow that, remove "ignore_unused_parameters")");
  }
  if (accumulation_->current().has_gradients) hooks_.after();
}

void Backward::begin_sharing() {
  // A run of one micro-batch has no fp32 sums in its plugin. Any further backward is reduced, and summed by the host.
  bool is_last = accumulation_->is_boundary() || (sums_in_16_bits_ && settings_->batch.accumulation == 1);
  // This rank may have joined another rank's backward already.
  if (sharding_->is_in_backward()) return;
  if (model_->units().take_turns()) {
    is_last = model_->turns().take({Kind::backward_begin, is_last ? 1 : 0}).index != 0;
  } else if (is_last || !settings_->accumulates_locally) {
    model_->turns().announce({Kind::running_backward, is_last ? 1 : 0});
  }
  begin_plugin(is_last);
}

void Backward::begin_plugin(bool is_last) {
  apply_scale();
  is_reduced_ = false;
  is_last_ = is_last;
  has_deferred_ = is_deferring_alone_ = false;
  if (is_last || !settings_->accumulates_locally) {
    has_communicated_ = true;
    ++shared_backwards_;
  }
  sharding_->begin_backward(is_last);
}

void Backward::end_sharing() {
  model_->units().close_all();
  if (model_->units().take_turns()) model_->turns().take({Kind::backward_end});
  sharding_->end_backward();
  // The norms are measured now, so that one rank alone can read them. A rank that has only served may add more.
  if (model_->turns().is_unanimous() && is_last_) measure();
}

void Backward::hold(size_t index, const at::Tensor& gradient, double factor) {
  sharding_->add_gradient(index, gradient.detach().to(at::kFloat).mul(factor));
  (*parameters_)[index].step.is_new = (*parameters_)[index].step.is_mixed = false;
  is_reduced_ = false;
  has_gradients_ = has_deferred_ = true;
  is_deferring_alone_ = false;
  accumulation_->end_backward(false);
}

void Backward::end_micro_batch() {
  // Beside other engines nothing stays held, so that the next micro-batch's deferred gradients can be dropped alone.
  if (has_deferred_ || (lone_trainer != this && sharding_->holds_gradients())) {
    begin_sharing();
    end_sharing();
  }
  is_deferring_alone_ = false;
  if (!settings_->accumulates_locally) meet();
}

void Backward::recover() {
  if (!pass_ || (!pass_->running.expired() && is_autograd_running())) return;
  const Pass failed = std::exchange(pass_, std::nullopt).value();
  if (failed.accumulating) (*parameters_)[*failed.accumulating].tensor().mutable_grad().reset();
  // Ranks that fail at the same place must agree, however much of the new gradients their plugins have summed.
  const auto is_new = [](const Parameter& parameter) { return parameter.step.is_new; };
  const bool joins_earlier = has_gradients_ && std::ranges::any_of(parameters_->trainable(), is_new);
  const bool is_clean = sharding_->take_back_new() && !joins_earlier;
  // The other ranks may be waiting for this rank's part of the reduction, which is now zeros.
  if (failed.is_shared) end_sharing();
  // The program will repeat the micro-batch, so none of its earlier backwards may stay either.
  if (is_clean && !accumulation_->current().has_gradients) return;
  is_spoiled_ = true;
  if (!has_gradients_) discard();
}

void Backward::refuse_if_spoiled() const {
  if (is_spoiled_)
    throw Error(
        "a backward has failed, and what it added to this step's earlier gradients cannot be taken back; to go on "
        "without all of them, call discard_gradients on all ranks");
}

Turn Backward::take_turn(Turn wish, const std::string& subject) {
  recover();
  return model_->turns().take(wish, subject);
}

bool Backward::meet(int64_t token) {
  if (!is_autograd_running()) model_->units().close_finished();
  take_turn({Kind::meeting, token});
  return model_->turns().is_unanimous();
}

void Backward::reduce() {
  const bool is_due = !sharding_->is_reduced() || sharding_->holds_gradients();
  if (tensor::largest_of(model_->world(), is_due ? 1 : 0, "unreduced gradients") != 0) {
    begin_plugin(true);
    sharding_->end_backward();
  }
  measure();
}

// The ranks first count those that have used each global tensor, and at the end those that hold gradients.
void Backward::measure() {
  const size_t tensors = model_->catalog().tensors().size();
  std::vector<int64_t> counts(tensors + 1);
  for (const Parameter& parameter : parameters_->trainable())
    counts[parameter.local().id] = parameter.step.was_used ? 1 : 0;
  counts.back() = sharding_->holds_gradients() ? 1 : 0;
  model_->world().all_reduce(at::from_blob(counts.data(), {std::ssize(counts)}, at::kLong), Reduction::sum,
                             "used parameters");
  if (counts.back() != 0) return reduce();
  for (Parameter& parameter : parameters_->trainable()) parameter.step.is_skipped = counts[parameter.local().id] == 0;
  unread_squares_ = squares_.sum_squares(model_->world(), tensors);
  is_reduced_ = true;
  is_norm_stale_ = false;
}

double Backward::read_norms(bool has_waited) {
  if (!unread_squares_.defined()) return norm_;
  if (!has_waited) tensor::wait_for(parameters_->device());
  const at::Tensor read = std::exchange(unread_squares_, {});
  const std::span squares(read.const_data_ptr<double>(), static_cast<size_t>(read.numel()));
  for (Parameter& parameter : parameters_->trainable()) parameter.step.norm = std::sqrt(squares[parameter.local().id]);
  return norm_ = std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0));
}

void Backward::apply_scale() {
  if (scale_ == 1) return;
  for (size_t index = 0; index < parameters_->size(); ++index) scale(index, scale_);
  scale_ = clipping_ = 1;
}

void Backward::scale(size_t index, double factor) {
  read_norms();
  sharding_->scale_sum(index, factor);
  is_norm_stale_ = true;
}

void Backward::clear(size_t index, bool is_dropped) {
  read_norms();
  sharding_->clear_sum(index);
  StepState& step = (*parameters_)[index].step;
  step.was_used = step.was_used && !is_dropped;
  step.is_skipped = step.is_skipped || is_dropped;
  is_norm_stale_ = true;
}

void Backward::set(size_t index, const at::Tensor& mean) {
  apply_scale();
  read_norms();
  sharding_->set_sum(index, mean.reshape(-1).to(at::kFloat).div(to_mean()));
  StepState& step = (*parameters_)[index].step;
  step.is_skipped = false;
  has_gradients_ = is_norm_stale_ = true;
  if (step.held.defined()) is_reduced_ = false;
}

void Backward::discard() {
  recover();
  if (sharding_->is_in_backward()) end_sharing();
  const int64_t after = has_communicated_ ? shared_backwards_ : discarded_after_;
  end_step();
  discarded_after_ = after;
}

void Backward::discard_deferred() {
  sharding_->drop_held_gradients();
  has_deferred_ = is_deferring_alone_ = accumulation_->current().has_gradients = false;
  has_gradients_ = sharding_->has_sums();
}

void Backward::end_step() {
  sharding_->end_step();
  gradient_hooks_.renew();
  is_reduced_ = false;
  scale_ = clipping_ = 1;
  has_gradients_ = has_deferred_ = is_deferring_alone_ = has_communicated_ = is_spoiled_ = false;
  accumulation_->current().has_gradients = false;
  discarded_after_ = 0;
}

}  // namespace drawbar::engine
