#include "access/copy_lender.hpp"

#include "access/checksums.hpp"
#include "access/shards.hpp"

namespace drawbar::access {

at::Tensor CopyLender::make_lazy(size_t index, at::IntArrayRef shape, at::ScalarType type, at::Device device,
                                 const char* absence) {
  const auto bytes = static_cast<size_t>(c10::multiply_integers(shape)) * c10::elementSize(type);
  const auto storage = c10::make_intrusive<tensor::LazyStorage>(bytes, device, absence);
  storage->lender = weak_from_this();
  storage->index = index;
  return storage->tensor(shape, type, true);
}

void CopyLender::begin(size_t loan, size_t /*index*/) {
  const at::Tensor exact = read(loan).view(-1);
  const at::Tensor lent = exact.to(lazy_tensor(loan).scalar_type());
  copies_[loan] = {exact, checksum_of(lent)};
  tensor::LazyStorage::of(lazy_tensor(loan))->fill(lent);
}

void CopyLender::end(size_t loan) {
  const Copy copy = copies_.extract(loan).mapped();
  tensor::LazyStorage& storage = *tensor::LazyStorage::of(lazy_tensor(loan));
  const at::Tensor lent = storage.values();
  storage.fill({});
  const uint64_t checksum = checksum_of(lent);
  if (checksum == copy.checksum) return;
  copy_changed(copy.exact, lent);
  write(loan, copy.exact, checksum);
}

}  // namespace drawbar::access
