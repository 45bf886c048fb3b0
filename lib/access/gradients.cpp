#include "access/gradients.hpp"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <bit>

#include "access/shards.hpp"
#include "drawbar/lazy_tensor.hpp"
#include "drawbar/util/log.hpp"
#include "tensor/device.hpp"

namespace drawbar::access {
namespace {

using engine::Parameter;
using Kind = engine::Turn::Kind;

// A turn for this id finishes the reduction, and gathers nothing.
constexpr int64_t no_tensor = -1;

constexpr const char* gradient_absence =
    "this `.grad` is spread over the ranks, and has no memory of its own; it stands for the gradient only until that "
    "is dropped or stepped, so keep or save a clone";

uint64_t bits_of(double number) { return std::bit_cast<uint64_t>(number); }

}  // namespace

Gradients::Gradients(const engine::StepSettings& settings, engine::Stepper& stepper, Marks& marks)
    : settings_(&settings),
      stepper_(&stepper),
      backward_(&stepper.backward()),
      model_(&stepper.model()),
      parameters_(&model_->parameters()),
      marks_(&marks),
      shown_(parameters_->size()) {
  model_->turns().serve_with(Kind::gradient_read, [this](int64_t id) { gather(id); });
}

Gradients::~Gradients() {
  for (size_t index = 0; index < shown_.size(); ++index) expire(index);
}

// Before the reduction, a rank cannot tell whether another has used a parameter.
void Gradients::show() {
  is_showing_ = true;
  const bool is_alone = model_->world().size() == 1;
  for (size_t index = 0; index < shown_.size(); ++index) {
    const Parameter& parameter = (*parameters_)[index];
    const bool is_used_here = parameter.step.was_used || parameter.step.held.defined();
    const bool may_be_used = backward_->is_reduced() ? !parameter.step.is_skipped
                                                     : is_used_here || (!is_alone && parameter.step.was_unfrozen);
    if (may_be_used) show(index);
  }
}

void Gradients::show(size_t index) {
  const at::Tensor& tensor = (*parameters_)[index].tensor();
  if (tensor.grad().defined()) return;
  Shown& shown = shown_[index];
  if (!shown.lazy.defined())
    shown.lazy = make_lazy(index, tensor.sizes(), tensor.scalar_type(), tensor.device(), gradient_absence);
  // The program gets an alias, since it may point that at other memory.
  tensor.mutable_grad() = shown.lazy.variable_data();
  shown.is_in_grad = is_showing_ = true;
}

void Gradients::expire(size_t index) {
  const Shown shown = std::exchange(shown_[index], {});
  if (!shown.lazy.defined()) return;
  tensor::LazyStorage::of(shown.lazy)->lender.reset();
  at::Tensor& gradient = (*parameters_)[index].tensor().mutable_grad();
  if (gradient.defined() && tensor::share_storage(gradient, shown.lazy)) gradient.reset();
}

void Gradients::expire() {
  end_loans();
  for (size_t index = 0; index < shown_.size(); ++index) expire(index);
  is_showing_ = false;
}

Gradients::Fate Gradients::fate_of(size_t index) const {
  const Shown& shown = shown_[index];
  if (!shown.is_in_grad) return Fate::unshown;
  const at::Tensor& gradient = (*parameters_)[index].tensor().grad();
  const bool is_kept = is_lazy(gradient) && tensor::share_storage(gradient, shown.lazy) && gradient.is_contiguous();
  if (!is_kept) return Fate::dropped;
  return shown.is_zeroed ? Fate::zeroed : Fate::kept;
}

// Another engine that trains the same parameter may be showing its gradient there.
bool Gradients::is_assigned(size_t index) const {
  const at::Tensor& gradient = (*parameters_)[index].tensor().grad();
  if (!gradient.defined()) return false;
  return shown_[index].is_in_grad ? fate_of(index) == Fate::dropped : !is_lazy(gradient);
}

void Gradients::collect(bool is_for_step) {
  const at::NoGradGuard no_gradients;
  std::vector<std::pair<size_t, at::Tensor>> assigned;
  for (size_t index = 0; index < shown_.size(); ++index) {
    const at::Tensor& gradient = (*parameters_)[index].tensor().grad();
    if (is_assigned(index)) assigned.emplace_back(index, is_lazy(gradient) ? gradient.clone() : gradient);
  }
  end_loans();
  std::vector<Fate> fates(shown_.size());
  for (size_t index = 0; index < shown_.size() && is_showing_; ++index) fates[index] = fate_of(index);
  if (is_showing_) apply(fates, !is_for_step && assigned.empty());

  for (size_t index = 0; index < shown_.size() && is_showing_; ++index) {
    if (fates[index] == Fate::unshown) continue;
    (*parameters_)[index].tensor().mutable_grad().reset();
    fates[index] == Fate::dropped ? expire(index) : void(shown_[index] = {shown_[index].lazy});
  }
  is_showing_ = false;
  // A tensor in place of a lazy one is the step's gradient. Any other is one micro-batch's, under the loss scale.
  for (const auto& [index, gradient] : assigned) {
    const double to_micro_batch = fates[index] == Fate::unshown ? 1 / stepper_->precision().loss_scale()
                                                                : static_cast<double>(settings_->batch.accumulation);
    (*parameters_)[index].tensor().mutable_grad().reset();
    backward_->hold(index, gradient, to_micro_batch * backward_->unit());
  }
}

// With `keeps_earlier`, dropping everything spares earlier micro-batches if this one has only deferred gradients. So a
// GAN can drop what its generator's backward has left in the discriminator, and still accumulate.
void Gradients::drop_all(const std::vector<Fate>& fates, bool keeps_earlier) {
  if (std::ranges::count(fates, Fate::unshown) == std::ssize(fates)) return;
  if (keeps_earlier && backward_->has_only_deferred()) {
    backward_->discard_deferred();
  } else {
    if (backward_->is_reduced() || !settings_->accumulates_locally) wait_for_readers();
    backward_->discard();
  }
  for (size_t index = 0; index < fates.size(); ++index) {
    if (fates[index] == Fate::zeroed) (*parameters_)[index].step.was_used = true;
  }
}

// A factor that all gradients have in common is left to the optimizer's pass.
void Gradients::apply(const std::vector<Fate>& fates, bool keeps_earlier) {
  const auto first_kept = std::ranges::find(fates, Fate::kept);
  if (first_kept == fates.end()) return drop_all(fates, keeps_earlier);
  const double common = shown_[static_cast<size_t>(first_kept - fates.begin())].factor;
  bool is_common = true;
  for (size_t index = 0; index < fates.size(); ++index) {
    const bool is_alike = fates[index] == Fate::kept && bits_of(shown_[index].factor) == bits_of(common);
    is_common = is_common && (is_alike || fates[index] == Fate::unshown);
  }
  if (is_common && common == 1) return;

  require_reduced(static_cast<size_t>(first_kept - fates.begin()));
  is_common ? backward_->scale_all(common) : wait_for_readers();
  for (size_t index = 0; index < fates.size(); ++index) {
    const double factor = shown_[index].factor;
    if (fates[index] == Fate::unshown || (fates[index] == Fate::kept && factor == 1)) continue;
    if (!(*parameters_)[index].step.is_skipped)
      mark(index, fates[index] == Fate::kept ? bits_of(factor) : static_cast<uint64_t>(fates[index]));
    if (fates[index] != Fate::kept) {
      backward_->clear(index, fates[index] == Fate::dropped);
    } else if (!is_common) {
      backward_->scale(index, factor);
    }
  }
}

void Gradients::wait_for_readers() { backward_->take_turn({Kind::edit}); }

void Gradients::mark(size_t index, uint64_t change) {
  marks_->add(Marks::Of::gradient, index, change + static_cast<uint64_t>(backward_->shared_backwards()));
}

void Gradients::refresh() {
  backward_->recover();
  collect(true);
  if (stepper_->accumulation().current().has_gradients) show();
}

bool Gradients::has(size_t index) const {
  if (is_assigned(index)) return true;
  return backward_->has_gradients() && fate_of(index) != Fate::dropped;
}

void Gradients::require_reduced(size_t index) {
  backward_->recover();
  backward_->refuse_if_spoiled();
  if (backward_->is_reduced()) return;
  backward_->take_turn({Kind::gradient_read, no_tensor},
                       "the gradient of " + util::quote((*parameters_)[index].name()));
  gather(no_tensor);
}

// All ranks run this in one turn. Each that holds the tensor gets its sums.
at::Tensor Gradients::gather(int64_t id) {
  const int64_t place = stepper_->progress().micro_steps;
  const at::Tensor state = at::tensor({place, -place, int64_t{backward_->is_reduced() ? 0 : 1}}, at::kLong);
  model_->world().all_reduce(state, Reduction::max, "a read of gradients");
  const auto* most = state.const_data_ptr<int64_t>();
  if (most[0] != -most[1])
    throw Error(
        "a rank has used `.grad` before the step's last micro-batch, and the others have gone on; use it there "
        "on all ranks, or only after the last backward");
  if (most[2] != 0) backward_->reduce();
  const engine::LocalTensor* local =
      id != no_tensor ? model_->catalog().local_tensor(static_cast<size_t>(id)) : nullptr;
  if (local == nullptr) return {};
  const at::Tensor sums = own_gradient(*model_, parameters_->index_of(local->tensor).value());
  local->replicas->all_reduce(sums, Reduction::sum, "the gradient of " + local->name());
  return sums;
}

at::Tensor Gradients::read(size_t index) {
  const Parameter& parameter = (*parameters_)[index];
  const std::string subject = "the gradient of " + util::quote(parameter.name());
  if (!shown_[index].is_in_grad) throw Error(subject + " is incomplete while a backward adds to it; use it afterwards");
  if (shown_[index].is_zeroed)
    return at::zeros({parameter.count()}, at::dtype(at::kFloat).device(parameters_->device()));
  at::Tensor sums;
  if (backward_->is_reduced() && is_whole_everywhere(*model_, *settings_, index)) {
    sums = own_gradient(*model_, index, true);
  } else {
    const auto id = static_cast<int64_t>(parameter.local().id);
    backward_->take_turn({Kind::gradient_read, id}, subject);
    sums = gather(id);
  }
  return sums.mul_(backward_->to_mean() * shown_[index].factor);
}

void Gradients::write(size_t index, const at::Tensor& values, uint64_t checksum) {
  require_reduced(index);
  wait_for_readers();
  backward_->set(index, values);
  shown_[index].factor = 1;
  shown_[index].is_zeroed = false;
  mark(index, checksum);
}

std::optional<double> Gradients::norm_of(size_t index) {
  if (!shown_[index].is_in_grad || !end_unpinned_loan(index)) return std::nullopt;
  if (shown_[index].is_zeroed) return 0;
  require_reduced(index);
  backward_->read_norms();
  const std::optional<double> norm = (*parameters_)[index].step.norm;
  return norm ? std::optional(std::abs(backward_->to_mean() * shown_[index].factor) * *norm) : std::nullopt;
}

bool Gradients::scale(size_t index, double factor) {
  if (!shown_[index].is_in_grad || !end_unpinned_loan(index)) return false;
  shown_[index].factor *= factor;
  return true;
}

bool Gradients::zero(size_t index) {
  if (!shown_[index].is_in_grad || !end_unpinned_loan(index)) return false;
  return shown_[index].is_zeroed = true;
}

double Gradients::factor_of(size_t index) {
  if (is_assigned(index)) refresh();
  if (!backward_->has_gradients() && !stepper_->is_within_step())
    throw Error("there are no gradients now; ask between backward and step");
  backward_->meet();
  gather(no_tensor);
  const Fate fate = fate_of(index);
  return fate == Fate::zeroed || fate == Fate::dropped ? 0 : backward_->to_mean() * shown_[index].factor;
}

void Gradients::set(size_t index, const at::Tensor& values) {
  const Parameter& parameter = (*parameters_)[index];
  const at::Tensor flat = flat_values(values, parameter.count(), parameter.name()).to(parameters_->device());
  factor_of(index);
  backward_->set(index, flat);
  shown_[index] = {shown_[index].lazy, shown_[index].is_in_grad};
  if (is_showing_) show(index);
}

double Gradients::norm() {
  const engine::Accumulation& accumulation = stepper_->accumulation();
  if (accumulation.is_within_step()) {
    if (!accumulation.awaits_step() || !accumulation.is_boundary())
      throw Error("a step's gradients are complete only after its last backward; ask then");
    refresh();
    backward_->refuse_if_spoiled();
    backward_->meet();
    backward_->reduce();
    return std::abs(backward_->to_mean()) * backward_->read_norms();
  }
  std::vector<engine::Slice> given;
  for (engine::Slice slice : model_->slices()) {
    const at::Tensor& gradient = (*parameters_)[slice.parameter].tensor().grad();
    if (!gradient.defined()) continue;
    slice.gradient = gradient.to_dense().contiguous().view(-1).narrow(0, slice.offset, slice.count());
    given.push_back(slice);
  }
  const at::Tensor squares =
      engine::GradientNorm(given, *parameters_).sum_squares(model_->world(), model_->catalog().tensors().size());
  tensor::wait_for(parameters_->device());
  return std::sqrt(squares.sum().item<double>());
}

double Gradients::clip_grad_norm(double max_norm) {
  if (!(max_norm > 0)) throw Error("clip_grad_norm: the maximum must be above 0");
  const double total_norm = norm();
  if (!std::isfinite(total_norm)) return total_norm;
  const double factor = engine::clipping_factor(total_norm, max_norm);
  if (stepper_->is_within_step()) {
    backward_->clip(factor);
    return total_norm;
  }
  for (const Parameter& parameter : parameters_->trainable()) {
    if (parameter.tensor().grad().defined()) parameter.tensor().grad().mul_(factor);
  }
  return total_norm;
}

}  // namespace drawbar::access
