#include "access/edit_finder.hpp"

#include <ATen/core/grad_mode.h>

#include "access/checksums.hpp"
#include "access/shards.hpp"
#include "drawbar/util/log.hpp"
#include "engine/autograd.hpp"
#include "tensor/device.hpp"
#include "tensor/messages.hpp"

namespace drawbar::access {
namespace {

using engine::Parameter;

at::Tensor range_of(const Parameter& parameter, const engine::Slice& slice) {
  return parameter.flat_weight().narrow(0, slice.offset, slice.count());
}

void check_new_memory(const Parameter& parameter) {
  const at::Tensor& tensor = parameter.tensor();
  const std::string subject = "the parameter " + util::quote(parameter.name());
  if (tensor.sizes() != parameter.compute_weight().sizes())
    throw Error(subject + " has changed its shape; make a new Engine");
  // torch::load puts the file's memory under a tensor without converting it, and the tensor then reads as noise.
  const bool is_loaded = parameter.has_new_version() && !tensor::share_storage(tensor, parameter.compute_weight());
  if (is_loaded && tensor.element_size() == 2 && tensor.storage().nbytes() == 2 * tensor.nbytes())
    throw Error(subject + " is of a 16-bit type, and torch::load has put fp32 bytes under it; " +
                "load before making the engine, or use Engine::load_weights");
}

// A lazy tensor whose unit is just being gathered has its values, and must not ask for them again.
at::Tensor copy_of(const at::Tensor& given) {
  const tensor::LazyStorage* storage = tensor::LazyStorage::of(given);
  const bool is_filled = storage != nullptr && storage->values().defined();
  const c10::impl::ExcludeDispatchKeyGuard direct(is_filled ? c10::DispatchKeySet(tensor::lazy_key)
                                                            : c10::DispatchKeySet());
  return given.clone();
}

bool shows_edit(const Parameter& parameter) { return parameter.has_new_version() || parameter.is_replaced(); }

}  // namespace

EditFinder::EditFinder(const engine::StepSettings& settings, engine::ShardedModel& model, Marks& marks)
    : model_(&model),
      parameters_(&model.parameters()),
      marks_(&marks),
      masters_(parameters_->size()),
      is_in_place_(parameters_->size_with_frozen()),
      remembered_(is_in_place_.size()),
      has_baseline_(is_in_place_.size()) {
  std::set<const engine::OptimizerState*> states;
  for (size_t index = 0; index < parameters_->size(); ++index) states.insert(&model.optimizers().state_of(index));
  bool has_copies = false;
  for (const engine::OptimizerState* state : states) {
    for (const engine::MasterSlice& slice : state->masters()) {
      masters_[slice.parameter].push_back(&slice);
      const Parameter& parameter = (*parameters_)[slice.parameter];
      if (parameter.is_sharded() || parameter.weight_type() != at::kFloat) continue;
      has_copies = has_copies || !slice.master.is_alias_of(parameter.flat_weight());
    }
  }
  has_copies = tensor::largest_of(model.world(), has_copies ? 1 : 0, "copies of weights") != 0;
  for (size_t index = 0; index < parameters_->size(); ++index) {
    const Parameter& parameter = (*parameters_)[index];
    // Replicas that each update all of a weight may differ in its last bits, which is no write.
    const bool may_drift = parameter.local().replicas->size() > 1 && is_whole_everywhere(model, settings, index);
    is_in_place_[index] = !has_copies && !may_drift && !parameter.is_sharded() &&
                          parameter.weight_type() == at::kFloat && parameter.aliases_flat_weight();
  }
  remember(true);
}

void EditFinder::remember(bool is_after_load) {
  std::vector<size_t> whole;
  for (size_t index = 0; index < (is_after_load ? parameters_->size_with_frozen() : parameters_->size()); ++index) {
    has_baseline_[index] = false;
    if (!is_in_place_[index] && !(*parameters_)[index].is_sharded()) whole.push_back(index);
  }
  if (is_after_load) readings_.clear();
  read(std::move(whole), Purpose::baseline);
}

void EditFinder::read(std::vector<size_t> indices, Purpose purpose) {
  if (indices.empty()) return;
  std::vector<at::Tensor> weights;
  for (const size_t index : indices) {
    weights.push_back((*parameters_)[index].compute_weight());
    if (purpose == Purpose::baseline) has_baseline_[index] = true;
  }
  // A GPU's readings wait for the step, so that no unit has to wait for the GPU.
  constexpr size_t most_readings = 4096;
  const bool is_judged_now = parameters_->device().is_cpu() || readings_.size() > most_readings;
  if (is_judged_now && purpose == Purpose::past) purpose = Purpose::current;
  readings_.push_back({std::move(indices), tensor::download(checksums_of(weights, parameters_->device())), purpose});
  if (!is_judged_now) return;
  tensor::wait_for(parameters_->device());
  judge_readings();
}

void EditFinder::judge_readings() {
  for (const Reading& reading : std::exchange(readings_, {})) {
    const auto* checksum = static_cast<const uint64_t*>(reading.checksums.const_data_ptr());
    for (const size_t index : reading.indices)
      reading.purpose == Purpose::baseline ? void(remembered_[index] = *checksum++)
                                           : judge(index, *checksum++, reading.purpose);
  }
}

void EditFinder::judge(size_t index, uint64_t checksum, Purpose purpose) {
  const bool is_current = purpose == Purpose::current;
  Parameter& parameter = (*parameters_)[index];
  uint64_t& mark = marks_->at(Marks::Of::weight, index);
  if (is_in_place_[index]) {
    mark = checksum;
    return parameter.aliases_flat_weight() ? parameter.accept_edit() : copy_to_slices(index);
  }
  const uint64_t before = remembered_[index].value();
  if (checksum == before) return parameter.has_new_version() && is_current ? parameter.accept_edit() : void();
  if (purpose == Purpose::past)
    throw Error("a forward or a hook has written to the sharded parameter " + util::quote(parameter.name()) +
                " through `.data`, which a GPU shows too late; write to the parameter itself, with gradients off");
  if (is_current) {
    copy_to_slices(index);
    checksum = checksum_of(parameter.compute_weight());
  }
  remembered_[index] = checksum;
  // A whole weight can still be set right, or back. A sharded one has gone into the shards, so its history counts.
  parameter.is_sharded() ? marks_->add(Marks::Of::weight, index, checksum) : void(mark += checksum - before);
}

// As in PyTorch, the parameter goes on sharing memory that the program has given it and still holds.
void EditFinder::follow_memory(size_t index) {
  Parameter& parameter = (*parameters_)[index];
  if (!parameter.is_replaced() && !parameter.follows_program()) return;
  check_new_memory(parameter);
  const at::Tensor given = parameter.tensor().variable_data();
  const at::Tensor& own = parameter.compute_weight();
  const size_t own_holders = tensor::share_storage(given, own) ? 3 : 2;
  const bool follows = given.storage().use_count() > own_holders && !parameter.is_sharded() &&
                       given.options().type_equal(own.options()) && given.device() == own.device() &&
                       given.is_non_overlapping_and_dense() && tensor::LazyStorage::of(given) == nullptr &&
                       (parameter.follows_program() || !tensor::share_storage(given, own));
  if (follows && !parameter.is_replaced()) return;
  const at::Tensor values = follows ? given : copy_of(given);
  parameter.renew_memory(follows ? given : at::Tensor());
  // The flat weight may hold an earlier write in place, which the new memory undoes.
  follows ? copy_changed(parameter.flat_weight(), values.flatten()) : void(parameter.compute_weight().copy_(values));
}

void EditFinder::start_taking(const std::vector<size_t>& indices) {
  const at::NoGradGuard no_gradients;
  for (const size_t index : indices) follow_memory(index);
  read(indices, Purpose::current);
}

void EditFinder::take(const std::vector<size_t>& indices) {
  start_taking(indices);
  if (!readings_.empty()) tensor::wait_for(parameters_->device());
  judge_readings();
}

bool EditFinder::is_offloaded(size_t index) const {
  const auto is_on_host = [](const engine::Slice& slice) { return slice.weight.is_cpu(); };
  if (index >= masters_.size())
    return std::ranges::any_of(*model_->frozen_weights().slices_of((*parameters_)[index].local()), is_on_host);
  return std::ranges::any_of(masters_[index],
                             [&](auto* slice) { return is_on_host(*slice) || slice->master.is_cpu(); });
}

// Copying a weight that has not changed changes nothing, and on a GPU it is quicker than asking.
void EditFinder::take_sharded(const std::vector<size_t>& indices) {
  const auto needs_wait = [&](size_t index) { return is_offloaded(index) || shows_edit((*parameters_)[index]); };
  if (parameters_->device().is_cpu() || std::ranges::any_of(indices, needs_wait)) return take(indices);
  for (const size_t index : indices) copy_to_slices(index);
  read(indices, Purpose::copied);
}

// An update leaves out a table that it changes in place by rows, since reading all of that would take longer than the
// step.
std::vector<size_t> EditFinder::whole_weights(bool is_for_update) {
  std::vector<size_t> indices;
  for (size_t index = 0; index < parameters_->size_with_frozen(); ++index) {
    const Parameter& parameter = (*parameters_)[index];
    if (parameter.is_sharded()) continue;
    const bool is_table = is_for_update && parameter.layout() == engine::GradientLayout::lazy_sparse;
    const bool needs_nothing = is_in_place_[index] && (is_table || parameter.local().replicas->size() == 1) &&
                               parameter.aliases_flat_weight() && !shows_edit(parameter);
    needs_nothing ? void(marks_->at(Marks::Of::weight, index) = 0) : indices.push_back(index);
  }
  return indices;
}

void EditFinder::opened(size_t unit, Use use) {
  std::vector<size_t> unread;
  std::vector<size_t> replaced;
  for (const size_t index : model_->units().entries()[unit].parameters) {
    const Parameter& parameter = (*parameters_)[index];
    if (!parameter.is_sharded()) continue;
    const bool is_replaced = parameter.is_replaced();
    if (is_replaced) replaced.push_back(index);
    if (!has_baseline_[index] && (is_replaced || use != Use::service)) unread.push_back(index);
  }
  read(std::move(unread), Purpose::baseline);
  if (!replaced.empty()) take(replaced);
}

bool EditFinder::has_write(size_t unit) {
  if (!readings_.empty()) take({});
  return std::ranges::any_of(model_->units().entries()[unit].parameters, [&](size_t index) {
    const Parameter& parameter = (*parameters_)[index];
    return parameter.is_sharded() && has_baseline_[index] &&
           remembered_[index] != checksum_of(parameter.compute_weight());
  });
}

void EditFinder::closing(size_t unit, Use use) {
  std::vector<size_t> sharded = model_->units().entries()[unit].parameters;
  std::erase_if(sharded, [&](size_t index) { return !(*parameters_)[index].is_sharded() || !has_baseline_[index]; });
  if (use == Use::loan || use == Use::service ||
      std::ranges::any_of(sharded, [&](size_t index) { return shows_edit((*parameters_)[index]); }))
    return take(sharded);
  // A backward only reads the weights, unless the program has hooked it.
  if (use == Use::backward)
    std::erase_if(sharded, [&](size_t index) { return !engine::has_program_hooks((*parameters_)[index].tensor()); });
  read(std::move(sharded), Purpose::past);
}

void EditFinder::copy_to_slices(size_t index) {
  const at::NoGradGuard no_gradients;
  Parameter& parameter = (*parameters_)[index];
  if (!parameter.aliases_flat_weight()) copy_changed(parameter.flat_weight(), parameter.compute_weight().flatten());
  parameter.accept_edit();
  for (const auto& [offset, copy] : parameter.copied_ranges)
    tensor::copy_values(copy, parameter.flat_weight().narrow(0, offset, copy.numel()));
  if (index >= masters_.size()) {
    for (const engine::Slice& slice : *model_->frozen_weights().slices_of(parameter.local()))
      tensor::copy_values(slice.weight, range_of(parameter, slice));
    return;
  }
  for (const engine::MasterSlice* slice : is_in_place_[index] ? decltype(masters_)::value_type() : masters_[index]) {
    const at::Tensor edited = range_of(parameter, *slice).to(model_->optimizers().state_of(index).device());
    copy_changed(slice->master, edited);
    tensor::copy_values(slice->staged, edited);
    tensor::copy_values(slice->weight, edited);
  }
}

}  // namespace drawbar::access
