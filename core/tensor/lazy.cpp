#include "tensor/lazy.hpp"

#include <c10/core/InferenceMode.h>

namespace drawbar::tensor {
namespace {

// A storage can be told to throw when it is read, but older LibTorch releases have no call to undo that. An explicit
// instantiation may name a private member, and this one hands out the flag.
bool& throws_when_read(c10::StorageImpl& storage);

template <bool c10::StorageImpl::* flag>
struct FlagAccess {
  friend bool& throws_when_read(c10::StorageImpl& storage) { return storage.*flag; }
};
template struct FlagAccess<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

}  // namespace

LazyStorage::LazyStorage(size_t bytes, at::Device device, std::string absence)
    : StorageImpl(use_byte_size_t(), static_cast<int64_t>(bytes), at::DataPtr(nullptr, device), nullptr, false) {
  release_data_and_set_meta_custom_data_ptr_error_msg_(std::move(absence));
  absence_ = get_extra_meta().custom_data_ptr_error_msg_.value();
}

LazyStorage* LazyStorage::of(const at::Tensor& tensor) {
  return tensor.has_storage() ? dynamic_cast<LazyStorage*>(tensor.storage().unsafeGetStorageImpl()) : nullptr;
}

void LazyStorage::fill(at::Tensor values) {
  values_ = std::move(values);
  throws_when_read(*this) = !values_.defined();
  set_data_ptr_noswap({values_.defined() ? values_.data_ptr() : nullptr, device()});
}

at::Tensor LazyStorage::tensor(at::IntArrayRef shape, at::ScalarType type, bool has_key) {
  const c10::InferenceMode off(false);
  const c10::DispatchKeySet keys(at::dtype(type).device(device()).computeDispatchKey());
  at::Tensor made =
      at::detail::make_tensor<c10::TensorImpl>(c10::Storage(c10::intrusive_ptr<StorageImpl>::reclaim_copy(this)),
                                               has_key ? keys.add(lazy_key) : keys, c10::scalarTypeToTypeMeta(type));
  made.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  return made;
}

}  // namespace drawbar::tensor
