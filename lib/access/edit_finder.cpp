#include "access/edit_finder.hpp"

#include "access/comparison.hpp"
#include "drawbar/util/checksum.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::access {
namespace {

using engine::Parameter;

std::string checksum_of(const Parameter& parameter) {
  const at::Tensor& weight = parameter.flat_weight();
  return util::Checksum().add({static_cast<const std::byte*>(weight.const_data_ptr()), weight.nbytes()}).text();
}

at::Tensor range_of(const Parameter& parameter, const engine::Slice& slice) {
  return parameter.flat_weight().narrow(0, slice.offset, slice.count());
}

// torch::load puts the file's memory under a tensor without converting it, and the tensor then reads as noise.
void refuse_mistyped_load(const Parameter& parameter) {
  const at::Tensor& tensor = parameter.tensor();
  const bool is_loaded = parameter.has_new_memory() && parameter.has_new_version();
  if (is_loaded && tensor.element_size() == 2 && tensor.storage().nbytes() == 2 * tensor.nbytes())
    throw Error("the parameter " + util::quote(parameter.name()) +
                " is of a 16-bit type, and torch::load has put fp32 bytes under it; " +
                "load before making the engine, or use Engine::load_weights");
}

void copy_to_flat_weight(Parameter& parameter) {
  parameter.refuse_lost_edit();
  refuse_mistyped_load(parameter);
  const at::Tensor& tensor = parameter.tensor();
  const at::Tensor& flat = parameter.flat_weight();
  if (tensor.sizes() != parameter.compute_weight().sizes())
    throw Error("the parameter " + util::quote(parameter.name()) + " has changed its shape; make a new Engine");
  if (tensor.const_data_ptr() != flat.const_data_ptr()) copy_changed(flat, tensor.detach().flatten().to(flat.device()));
  parameter.reattach();
}

}  // namespace

EditFinder::EditFinder(const engine::StepSettings& settings, engine::ShardedModel& model)
    : model_(&model),
      parameters_(&model.parameters()),
      masters_(parameters_->size()),
      nvme_checksums_(parameters_->size_with_frozen()) {
  std::set<const engine::OptimizerState*> states;
  for (size_t index = 0; index < parameters_->size(); ++index) states.insert(&model.optimizers().state_of(index));
  for (const engine::OptimizerState* state : states) {
    for (const engine::MasterSlice& slice : state->masters()) masters_[slice.parameter].push_back(&slice);
  }

  if (!parameters_->device().is_cpu()) gpu_checksums_.emplace().remember(*parameters_);
  for (size_t index = 0; !gpu_checksums_ && index < nvme_checksums_.size(); ++index) {
    Parameter& parameter = (*parameters_)[index];
    const bool is_offloaded = settings.weight_disk || (settings.optimizer_disk && index < parameters_->size());
    if (!is_offloaded || parameter.layout() != engine::GradientLayout::dense) continue;
    nvme_checksums_[index].emplace();
    update_checksum(index);
    parameter.after_refresh([this, index] { update_checksum(index); });
  }
  model.units().before_leaving([this](size_t index) { take_edit(index, routine_search()); });
}

void EditFinder::take_edit(size_t index, Search search) {
  Parameter& parameter = (*parameters_)[index];
  const bool compares = search == Search::values_too && parameter.is_gathered();
  if (parameter.is_edited() || (compares && !are_known_equal(parameter.compute_weight(), parameter.flat_weight()))) {
    copy_to_flat_weight(parameter);
  } else if (!compares || !differs_from_slices(index)) {
    return;
  }
  update_checksum(index);
  copy_to_slices(index);
}

void EditFinder::take_all_edits() {
  for (size_t index = 0; index < parameters_->size_with_frozen(); ++index) take_edit(index, Search::values_too);
}

// The norm waits for the GPU anyway, so the comparison costs no wait of its own.
void EditFinder::before_norm() {
  if (gpu_checksums_) gpu_checksums_->start_comparing(*parameters_);
}

void EditFinder::before_update() {
  for (size_t index = 0; index < parameters_->size(); ++index) take_edit(index, routine_search());
  if (!gpu_checksums_) return;
  for (const size_t index : gpu_checksums_->changed()) take_edit(index, Search::values_too);
}

void EditFinder::after_update() {
  if (gpu_checksums_) gpu_checksums_->remember(*parameters_);
}

void EditFinder::update_checksum(size_t index) {
  const Parameter& parameter = (*parameters_)[index];
  if (nvme_checksums_[index] && parameter.is_gathered()) nvme_checksums_[index] = checksum_of(parameter);
}

bool EditFinder::differs_from_slices(size_t index) const {
  const Parameter& parameter = (*parameters_)[index];
  if (nvme_checksums_[index]) return nvme_checksums_[index] != checksum_of(parameter);
  if (index < masters_.size()) {
    return std::ranges::any_of(masters_[index], [&](const engine::MasterSlice* slice) {
      return !are_known_equal(range_of(parameter, *slice), slice->master);
    });
  }
  return std::ranges::any_of(*model_->frozen_weights().slices_of(parameter.local()), [&](const engine::Slice& slice) {
    return !are_known_equal(range_of(parameter, slice), slice.weight);
  });
}

void EditFinder::copy_to_slices(size_t index) const {
  const Parameter& parameter = (*parameters_)[index];
  if (index >= masters_.size()) {
    for (const engine::Slice& slice : *model_->frozen_weights().slices_of(parameter.local()))
      tensor::copy_values(slice.weight, range_of(parameter, slice));
    return;
  }
  for (const engine::MasterSlice* slice : masters_[index]) {
    const at::Tensor edited = range_of(parameter, *slice).to(model_->optimizers().state_of(index).device());
    copy_changed(slice->master, edited);
    tensor::copy_values(slice->staged, edited);
    tensor::copy_values(slice->weight, edited);
  }
}

}  // namespace drawbar::access
