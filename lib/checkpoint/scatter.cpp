#include "checkpoint/scatter.hpp"

#include "drawbar/util/log.hpp"

namespace drawbar::checkpoint {
namespace {

size_t trainable_index(const engine::ShardedModel& model, const at::Tensor& parameter) {
  if (const auto index = model.parameters().index_of(parameter, "the call")) return *index;
  throw InputError("the parameter is not trained, so it has no master, optimizer state or gradient");
}

at::Tensor flat_values(const at::Tensor& values, int64_t count, const std::string& name) {
  if (values.numel() == count) return values.detach().to_dense().reshape(-1);
  throw InputError("the values for " + util::quote(name) + " have " + std::to_string(values.numel()) +
                   " elements; give " + std::to_string(count));
}

}  // namespace

void scatter_trainable(const engine::ShardedModel& model, const at::Tensor& parameter,
                       const std::optional<std::string>& slot, const at::Tensor& values) {
  const size_t index = trainable_index(model, parameter);
  const std::string& name = model.parameters()[index].name();
  const engine::OptimizerState& state = model.optimizers().state_of(index);
  const auto slots = state.slots_of(index);
  if (slot && !slots.contains(*slot))
    throw InputError("the parameter " + util::quote(name) + " has no optimizer state " + util::quote(*slot));
  const std::vector<int64_t> shape = (slot ? slots.at(*slot) : std::nullopt).value_or(parameter.sizes().vec());
  const at::Tensor flat = flat_values(values, c10::multiply_integers(shape), name);
  for (const engine::StateShard& shard : state.shards_of(index)) {
    if (shard.slot == nullptr ? !slot : slot == shard.slot)
      tensor::copy_values(shard.values, flat.narrow(0, shard.offset, shard.values.numel()));
  }
}

void scatter_gradient(engine::Stepper& stepper, const at::Tensor& parameter, const at::Tensor& values) {
  const size_t index = trainable_index(stepper.model(), parameter);
  engine::Parameter& own = stepper.model().parameters()[index];
  if (own.layout() == engine::GradientLayout::lazy_sparse)
    throw InputError("the gradient of " + util::quote(own.name()) + " has only the rows in use, so it cannot be set");
  const at::Tensor flat = flat_values(values, own.count(), own.name());
  const double factor = stepper.finish_gradients();
  own.step.was_used = true;
  for (const engine::Slice& slice : stepper.model().slices()) {
    if (slice.parameter == index)
      tensor::copy_values(slice.gradient, flat.narrow(0, slice.offset, slice.count()).to(at::kFloat).div(factor));
  }
}

std::vector<std::pair<at::Tensor, at::Tensor>> gradient_views(engine::Stepper& stepper) {
  stepper.average_gradients();
  std::vector<std::pair<at::Tensor, at::Tensor>> views;
  for (const engine::Slice& slice : stepper.model().slices()) {
    const engine::Parameter& parameter = stepper.model().parameters()[slice.parameter];
    if (tensor::is_on_disk(slice.gradient)) continue;
    if (slice.count() == parameter.count() && parameter.layout() == engine::GradientLayout::dense &&
        !parameter.step.is_skipped)
      views.emplace_back(parameter.tensor(), slice.gradient.view(parameter.tensor().sizes()));
  }
  return views;
}

}  // namespace drawbar::checkpoint
