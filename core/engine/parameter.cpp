#include "engine/parameter.hpp"

#include <ATen/Parallel.h>

#include "drawbar/util/log.hpp"
#include "simd/simd.hpp"
#include "tensor/buffer.hpp"
#include "tensor/nan_pages.hpp"

namespace drawbar::engine {
namespace {

drawbar_parameter description_of(const std::string& name, const std::vector<int64_t>& shape) {
  return {sizeof(drawbar_parameter), name.c_str(), shape.data(), std::ssize(shape), c10::multiply_integers(shape)};
}

// LibTorch's copy is slower than this: its dispatch dominates for a small tensor, and for a large one it writes through
// the cache.
void copy_flat(const at::Tensor& from, const at::Tensor& to) {
  const bool is_plain = from.is_cpu() && to.is_cpu() && to.scalar_type() == at::kFloat && to.is_contiguous();
  if (!is_plain || to.numel() != from.numel()) return void(to.detach().copy_(from.view(to.sizes())));
  const drawbar_buffer source = tensor::buffer_of(from);
  auto* const target = to.mutable_data_ptr<float>();
  at::parallel_for(0, source.count, Parameter::most_for_one_thread, [&](int64_t begin, int64_t end) {
    simd::widen_non_temporal(drawbar_subrange(source, begin, end - begin), target + begin);
  });
}

}  // namespace

Parameter::Parameter(const LocalTensor& local, at::ScalarType weight_type, at::ScalarType compute_type)
    : tensor_(local.tensor),
      version_(tensor_.unsafeGetTensorImpl()->version_counter()),
      weight_type_(weight_type),
      compute_type_(compute_type),
      local_(&local),
      shape_(tensor().sizes().vec()),
      description_(description_of(name(), shape_)),
      whole_description_(description_of(name(), local.whole_shape)) {}

void Parameter::place(const at::Tensor& flat) {
  flat_weight_ = flat;
  const at::Tensor weight = flat.view(shape_).copy_(local_->initial_values(flat.device()));
  // The tensor gets a storage of its own, so that saving or cloning it does not copy its neighbours too.
  use(aliases_flat_weight()
          ? tensor::wrap_memory(flat.data_ptr(), shape_, flat.options(), std::make_shared<at::Tensor>(flat))
          : weight.to(compute_type_));
}

void Parameter::use(at::Tensor data) {
  data_ = std::move(data);
  tensor().set_data(data_);
  seen_data_ = data_.const_data_ptr();
  seen_version_ = version_.current_version();
}

// Autograd has saved views of the tensor, so it is their common storage that changes.
void Parameter::swap_storage(void* data, std::shared_ptr<void> owner) {
  data_.storage().set_data_ptr_noswap(c10::InefficientStdFunctionContext::makeDataPtr(
      data, [owner = std::move(owner)](void* /*data*/) {}, tensor().device()));
  seen_data_ = data;
}

void Parameter::withdraw() {
  flat_weight_.reset();
  gathered_.reset();
  refuse_lost_edit();
  const std::shared_ptr<void> absent = tensor::nan_pages(tensor().nbytes(), tensor().device());
  swap_storage(absent.get(), absent);
}

void Parameter::restore(const at::Tensor& flat) {
  refuse_lost_edit();
  flat_weight_ = flat;
  step.was_gathered = true;
  const auto values = std::make_shared<at::Tensor>(flat.to(compute_type_));
  swap_storage(values->data_ptr(), gathered_ = values);
  if (after_refresh_) after_refresh_();
}

// The tensor gets a second storage over the same memory, and `withdraw` repoints only the first.
void Parameter::begin_snapshot() {
  if (snapshots_++ > 0 || !gathered_) return;
  data_before_snapshot_ = data_;
  use(tensor::wrap_memory(data_.data_ptr(), shape_, data_.options(), gathered_));
}

void Parameter::end_snapshot() {
  if (--snapshots_ == 0 && data_before_snapshot_.defined()) use(std::exchange(data_before_snapshot_, {}));
}

void Parameter::refuse_lost_edit() const {
  if (!is_gathered() && is_edited())
    throw Error("the parameter " + util::quote(name()) +
                " is sharded, so a change to it is lost; make it within Engine::with_whole");
}

void Parameter::refresh() {
  if (!aliases_flat_weight() && is_gathered()) copy_flat(flat_weight_, data_);
  if (after_refresh_) after_refresh_();
  bump_version();
}

void Parameter::refresh_part(c10::function_ref<void(const at::Tensor&)> write) {
  if (compute_type_ == at::kDouble) return refresh();  // the row functions do not take fp64
  if (!aliases_flat_weight()) write(data_);
  bump_version();
}

// A new version makes autograd refuse a graph that was built on the old values.
void Parameter::bump_version() {
  version_.bump();
  seen_version_ = version_.current_version();
}

void Parameter::reattach() {
  if (!aliases_flat_weight()) copy_flat(flat_weight_, data_);
  use(data_);
}

}  // namespace drawbar::engine
