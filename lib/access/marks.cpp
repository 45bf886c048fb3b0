#include "access/marks.hpp"

#include <ATen/ops/from_blob.h>

#include "access/checksums.hpp"
#include "drawbar/util/checksum.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::access {
namespace {

// Returns the place of the first number that is not the same on all ranks. The largest complement gives the smallest.
std::optional<size_t> first_difference(const ProcessGroup& group, std::vector<uint64_t> numbers) {
  const size_t count = numbers.size();
  for (size_t i = 0; i < count; ++i) numbers.push_back(~numbers[i]);
  group.all_reduce(at::from_blob(numbers.data(), {std::ssize(numbers)}, at::kLong), Reduction::max,
                   "the program's changes");
  for (size_t i = 0; i < count; ++i) {
    if (numbers[i] != ~numbers[count + i]) return i;
  }
  return std::nullopt;
}

[[noreturn]] void refuse(Marks::Of what, const std::string& name) {
  const std::string quoted = util::quote(name);
  if (what == Marks::Of::weight)
    throw Error("the ranks have written different values to the parameter " + quoted +
                "; write the same on all, or name the rank that counts as GatheredParameters' modifier_rank");
  if (what == Marks::Of::state)
    throw Error("the ranks have written different values to the optimizer state of " + quoted +
                "; write the same on all");
  throw Error("the ranks have changed or dropped the gradient of " + quoted +
              " in different ways; it is the mean over all ranks, so all must treat it alike");
}

}  // namespace

Marks::Marks(const engine::ShardedModel& model) : model_(&model), marks_(model.parameters().size_with_frozen()) {
  for (const engine::ReplicaGroup& replicas : model.catalog().replicas()) {
    std::vector<size_t> held;
    for (size_t index = 0; index < marks_.size(); ++index) {
      if (model.parameters()[index].local().replicas == &replicas.group) held.push_back(index);
    }
    if (replicas.group.size() > 1 && !held.empty()) shared_.emplace_back(&replicas.group, held);
  }
  for (const engine::LocalTensor& local : model.parameters().local_tensors()) {
    if (!local.is_left_alone || local.is_part || !local.tensor.requires_grad() || model.world().size() == 1) continue;
    if (!model.parameters().index_with_frozen(local.tensor, "the model")) trained_elsewhere_.push_back(&local);
  }
}

// Each rank has its own gradient for these, so an optimizer of the program's would train a different model on each.
void Marks::check_trained_elsewhere() const {
  if (trained_elsewhere_.empty()) return;
  std::vector<uint64_t> checksums(trained_elsewhere_.size());
  std::ranges::transform(trained_elsewhere_, checksums.begin(),
                         [](const engine::LocalTensor* local) { return checksum_of(local->tensor.detach()); });
  if (const std::optional<size_t> place = first_difference(model_->world(), checksums))
    throw Error(
        "the parameter " + util::quote(trained_elsewhere_[*place]->name()) +
        " differs between the ranks, and is not in " +
        "the engine's optimizer; put it there, give it an engine of its own, or average its gradient over the ranks");
}

void Marks::add(Of what, size_t parameter, uint64_t change) {
  const std::array both{at(what, parameter), change};
  at(what, parameter) = util::checksum_of(std::as_bytes(std::span(both)));
}

void Marks::check(uint64_t of_all_gradients) {
  check_trained_elsewhere();
  for (const auto& [group, held] : shared_) {
    std::vector<uint64_t> all;
    for (const size_t index : held) {
      all.insert(all.end(), {at(Of::weight, index), at(Of::gradient, index) + of_all_gradients, at(Of::state, index)});
    }
    if (!first_difference(*group, {util::checksum_of(std::as_bytes(std::span(all)))})) continue;
    const size_t place = first_difference(*group, all).value();
    refuse(static_cast<Of>(place % 3), model_->parameters()[held[place / 3]].name());
  }
  std::ranges::fill(marks_, std::array<uint64_t, 3>());
}

void Marks::clear(Of what) {
  for (size_t index = 0; index < marks_.size(); ++index) at(what, index) = 0;
}

}  // namespace drawbar::access
