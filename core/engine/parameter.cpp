#include "engine/parameter.hpp"

#include <ATen/Parallel.h>

#include "drawbar/util/log.hpp"
#include "simd/simd.hpp"
#include "tensor/buffer.hpp"

namespace drawbar::engine {
namespace {

drawbar_parameter description_of(const std::string& name, const std::vector<int64_t>& shape) {
  return {sizeof(drawbar_parameter), name.c_str(), shape.data(), std::ssize(shape), c10::multiply_integers(shape)};
}

// LibTorch's copy is slower than this: its dispatch dominates for a small tensor, and for a large one it writes through
// the cache.
void copy_flat(const at::Tensor& from, const at::Tensor& to) {
  const bool is_plain = from.is_cpu() && to.is_cpu() && to.scalar_type() == at::kFloat && to.is_contiguous();
  if (!is_plain || to.numel() != from.numel()) return void(to.variable_data().copy_(from.view(to.sizes())));
  const drawbar_buffer source = tensor::buffer_of(from);
  auto* const target = to.mutable_data_ptr<float>();
  at::parallel_for(0, source.count, Parameter::most_for_one_thread, [&](int64_t begin, int64_t end) {
    simd::widen_non_temporal(drawbar_subrange(source, begin, end - begin), target + begin);
  });
}

// The result has a storage of its own, so that saving or cloning it does not copy its neighbours too.
at::Tensor alone_over(const at::Tensor& memory, at::IntArrayRef shape) {
  return tensor::wrap_memory(memory.data_ptr(), shape, memory.options(), std::make_shared<at::Tensor>(memory));
}

// If the program still has a tensor over this storage, that gets memory of its own.
void leave_to_program(const at::Tensor& old) {
  if (!old.defined() || old.storage().use_count() == 1) return;
  if (tensor::LazyStorage* lazy = tensor::LazyStorage::of(old)) {
    lazy->lender.reset();
    return lazy->fill(old.clone());
  }
  old.storage().set_data_ptr_noswap(old.clone().storage().set_data_ptr({}));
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
  flat.view(shape_).copy_(local_->initial_values(flat.device()));
  flat_weight_ = flat;
  renew_memory();
  seen_version_ = version_.current_version();
}

const at::Tensor& Parameter::current() const {
  if (snapshot_.defined()) return snapshot_;
  return is_sharded() && openings_ == 0 ? lazy_ : data_;
}

bool Parameter::is_replaced() const {
  const at::Tensor& own = current();
  return !tensor::share_storage(tensor_, own) || tensor_.sizes() != own.sizes() || tensor_.strides() != own.strides() ||
         tensor_.storage_offset() != own.storage_offset() || tensor_.dtype() != own.dtype();
}

// Memory that the program has given the tensor stays there until lib/access has taken its values.
void Parameter::repoint(c10::function_ref<void()> change) {
  const bool was_replaced = is_replaced();
  change();
  if (!was_replaced) tensor_.set_data(current());
}

void Parameter::make_lazy() {
  const auto storage = c10::make_intrusive<tensor::LazyStorage>(
      static_cast<size_t>(count()) * c10::elementSize(compute_type_), data_.device(),
      "the parameter " + util::quote(name()) + " is sharded, and this tensor cannot gather it; use the parameter " +
          "itself while its engine lives, or a clone that was made while it had values");
  std::tie(storage->lender, storage->index) = lender_;
  data_ = storage->tensor(shape_, compute_type_, false);
  lazy_ = storage->tensor(shape_, compute_type_, true);
}

void Parameter::set_lender(std::weak_ptr<tensor::Lender> lender, size_t index) {
  lender_ = {std::move(lender), index};
  if (tensor::LazyStorage* storage = tensor::LazyStorage::of(lazy_))
    std::tie(storage->lender, storage->index) = lender_;
}

// Autograd has saved views of the tensor, so it is their common storage that is emptied and filled.
void Parameter::withdraw() {
  flat_weight_.reset();
  if (!is_sharded()) repoint([&] { make_lazy(); });
  tensor::LazyStorage::of(data_)->fill({});
}

void Parameter::restore(const at::Tensor& flat) {
  flat_weight_ = flat;
  tensor::LazyStorage::of(data_)->fill(flat.to(compute_type_));
}

void Parameter::open() {
  is_sharded() ? repoint([&] { ++openings_; }) : void(++openings_);
}

void Parameter::close() {
  is_sharded() ? repoint([&] { --openings_; }) : void(--openings_);
}

void Parameter::begin_snapshot() {
  if (snapshots_++ == 0 && is_sharded())
    repoint([&] { snapshot_ = alone_over(tensor::LazyStorage::of(data_)->values(), shape_); });
}

void Parameter::end_snapshot() {
  if (--snapshots_ == 0) repoint([&] { snapshot_.reset(); });
}

void Parameter::renew_memory(const at::Tensor& followed) {
  const bool was_engines = data_.defined() && (is_sharded() || aliases_flat_weight());
  const std::array old{was_engines ? data_ : at::Tensor(), snapshot_};
  const at::Tensor values = followed.defined() ? followed : flat_weight_.to(compute_type_);
  follows_program_ = followed.defined();
  if (is_sharded()) {
    make_lazy();
    tensor::LazyStorage::of(data_)->fill(values);
  } else {
    data_ = follows_program_ ? followed : alone_over(values, shape_);
  }
  if (snapshot_.defined()) snapshot_ = alone_over(values, shape_);
  tensor_.set_data(current());
  std::ranges::for_each(old, leave_to_program);
}

void Parameter::accept_edit() {
  if (!aliases_flat_weight()) copy_flat(flat_weight_, data_);
  seen_version_ = version_.current_version();
}

void Parameter::refresh() {
  if (is_gathered() && !aliases_flat_weight()) copy_flat(flat_weight_, data_);
  bump_version();
}

void Parameter::refresh_part(c10::function_ref<void(const at::Tensor&)> write) {
  if (compute_type_ == at::kDouble || !data_.is_contiguous()) return refresh();  // the row functions take neither
  if (!aliases_flat_weight()) write(data_);
  bump_version();
}

// A new version makes autograd refuse a graph that was built on the old values.
void Parameter::bump_version() {
  version_.bump();
  seen_version_ = version_.current_version();
}

}  // namespace drawbar::engine
