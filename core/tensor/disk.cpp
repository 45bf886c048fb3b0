#include "tensor/disk.hpp"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

namespace drawbar::tensor {
namespace {

// A storage that has this deleter is known to be on a disk.
void delete_extent(void* extent) { delete static_cast<Extent*>(extent); }

}  // namespace

at::Tensor wrap_extent(std::unique_ptr<Extent> extent, void* address, int64_t count, at::ScalarType type) {
  return at::for_blob(address, {count}).context(extent.release(), delete_extent).options(at::dtype(type)).make_tensor();
}

const Extent* extent_of(const at::Tensor& values) {
  return values.has_storage() ? values.storage().data_ptr().cast_context<Extent>(delete_extent) : nullptr;
}

void run_jobs(const std::vector<Job>& jobs, const JobWork& work) {
  std::vector<std::vector<at::Tensor>> values;
  for (const Job& job : jobs) {
    values.emplace_back();
    for (const Operand& operand : job) {
      if (const Extent* extent = extent_of(operand.values)) return extent->disk().run(jobs, work);
      values.back().push_back(operand.values);
    }
  }
  work(0, values);
}

at::Tensor in_memory(const at::Tensor& values) {
  if (!is_on_disk(values)) return values;
  at::Tensor loaded = at::empty(values.sizes(), values.options());
  copy_values(loaded, values);
  return loaded;
}

void change(const at::Tensor& values, bool reads, const std::function<void(const at::Tensor&, int64_t)>& work) {
  if (!is_on_disk(values)) return work(values, 0);
  extent_of(values)->disk().run_in_parts({{values, reads, true}},
                                         [&](const auto& parts, int64_t first) { work(parts[0], first); });
}

void copy_values(const at::Tensor& to, const at::Tensor& from, bool add) {
  if (to.is_same(from) && !add) return;
  if (!is_on_disk(to) && !is_on_disk(from)) return void(add ? to.add_(from.to(to.device())) : to.copy_(from));
  extent_of(is_on_disk(to) ? to : from)
      ->disk()
      .run_in_parts({{to, add, true}, {from}},
                    [&](const auto& parts, int64_t /*first*/) { copy_values(parts[0], parts[1], add); });
}

void zero(const at::Tensor& values) {
  change(values, false, [](const at::Tensor& part, int64_t /*first*/) { part.zero_(); });
}

at::Tensor clone(const at::Tensor& values) {
  if (!is_on_disk(values)) return values.clone();
  at::Tensor cloned = extent_of(values)->disk().zeros(values.numel(), values.scalar_type());
  copy_values(cloned, values);
  return cloned;
}

}  // namespace drawbar::tensor
