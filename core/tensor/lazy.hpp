// A lazy tensor has a shape, but its values are spread over the ranks: a ZeRO-3 weight, or a parameter's `.grad`. It
// carries a dispatch key, so that lib/access can gather the values for any operation on it. Its views are lazy too.
// Code that goes past the dispatcher to its memory gets an error, so nothing but the true values is ever read.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

namespace drawbar::tensor {

// PyTorch keeps this key for tensors whose values come later, and does not use it itself.
constexpr c10::DispatchKey lazy_key = c10::DispatchKey::DeferredInit;

// lib/access defines this class, which fills lazy storages.
class Lender;

class LazyStorage final : public c10::StorageImpl {
 public:
  // `absence` is the message for a read while the storage is empty.
  LazyStorage(size_t bytes, at::Device device, std::string absence);

  // Returns null if the tensor has another kind of storage.
  static LazyStorage* of(const at::Tensor& tensor);

  // All tensors over the storage use the memory of these contiguous values. An undefined tensor empties the storage.
  void fill(at::Tensor values);
  const at::Tensor& values() const { return values_; }
  std::string absence() const { return std::string(absence_); }

  // Returns a contiguous tensor over the storage. Without the key, its operations skip the detour to the lender.
  at::Tensor tensor(at::IntArrayRef shape, at::ScalarType type, bool has_key);

  std::weak_ptr<Lender> lender;
  size_t index = 0;  // the lender knows the storage by this

 private:
  at::Tensor values_;
  std::string_view absence_;  // the storage keeps the text
};

// This is Tensor::is_alias_of for tensors that may be lazy, whose memory that would look at.
inline bool share_storage(const at::Tensor& a, const at::Tensor& b) {
  return a.has_storage() && b.has_storage() && a.storage().unsafeGetStorageImpl() == b.storage().unsafeGetStorageImpl();
}

}  // namespace drawbar::tensor
