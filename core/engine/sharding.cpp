#include "engine/sharding.hpp"

#include "engine/gradient_hooks.hpp"
#include "process/log.hpp"

namespace drawbar::engine {

Sharding::Sharding(const host::Choice& choice, Parameters& parameters, const host::Communicator& world,
                   const drawbar_types& types, at::Device device)
    : parameters_(&parameters),
      types_(types),
      host_(parameters, world, types, device),
      gradient_channel_{world.duplicate()},
      weight_channel_{world.duplicate()},
      instance_(choice),
      table_(choice.plugin.table<drawbar_sharding>()) {
  for (const Parameter& parameter : parameters.trainable()) {
    indices_.push_back(std::ssize(descriptions_));
    descriptions_.push_back(&parameter.description());
  }
  replicas_ = {sizeof(drawbar_replicas), world.rank(),       world.size(),    indices_.data(),
               std::ssize(indices_),     &gradient_channel_, &weight_channel_};
  plan_ = {sizeof(drawbar_plan),      &host_.table(),  &types_, descriptions_.data(),
           std::ssize(descriptions_), &only_replicas_, 1};
  check(table_.plan(instance_.get(), &plan_));
  host_.end_planning();

  for (const Parameter& parameter : parameters.trainable()) {
    if (!parameter.home().defined())
      instance_.fail(DRAWBAR_FAILURE, "it did not place " + process::quote(parameter.name()));
  }
  all_slices_ = gather_addresses(slices(), ProcessGroup(world));
  if (const auto fault = find_coverage_fault(all_slices_, parameters)) instance_.fail(DRAWBAR_FAILURE, *fault);
  // No rank's slices overlap, so this many whole ones are all of them.
  const auto is_whole = [&](const SliceAddress& address) {
    return address.count == parameters[address.parameter].count();
  };
  if (choice.plugin.can(DRAWBAR_SHARDING_KEEPS_WHOLE_PARAMETERS) &&
      std::ranges::count_if(all_slices_, is_whole) != world.size() * std::ssize(indices_)) {
    instance_.fail(DRAWBAR_FAILURE,
                   "it declares that it keeps whole parameters, but not every rank claims each as one slice");
  }
}

void Sharding::backward(const at::Tensor& loss, bool is_first, bool is_last) {
  // Another engine's backward may have passed through this model, as in adversarial training.
  drop_gradients();
  check(table_.backward_begin(instance_.get(), is_first ? 1 : 0, is_last ? 1 : 0));
  std::vector<bool> has_arrived(parameters_->size());
  const GradientHooks hooks(*parameters_, [&](size_t index) {
    if (has_arrived[index]) {
      throw Error("the gradient of " + process::quote((*parameters_)[index].name()) +
                  " was finished twice in one backward; use the parameter in only one nested backward pass");
    }
    has_arrived[index] = true;
    check(table_.gradient_ready(instance_.get(), static_cast<int64_t>(index)));
  });
  // No error, since one rank's batch may rightly use no parameter.
  loss.requires_grad() ? loss.backward()
                       : process::warn("a loss does not depend on any parameter, so its gradients are zero");
  check(table_.backward_end(instance_.get()));
  drop_gradients();
}

void Sharding::publish() {
  check(table_.publish(instance_.get()));
  for (Parameter& parameter : parameters_->trainable()) parameter.show_home();
}

void Sharding::check(drawbar_status status) {
  const std::exception_ptr cause = host_.take_failure();
  if (cause) std::rethrow_exception(cause);
  instance_.check(status);
}

void Sharding::drop_gradients() {
  for (const Parameter& parameter : parameters_->trainable()) parameter.tensor().mutable_grad().reset();
}

}  // namespace drawbar::engine
