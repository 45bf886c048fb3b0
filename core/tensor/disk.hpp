// The core's interface to NVMe offload. An offloaded tensor is flat, and its values lie in a file. It has addresses, so
// it can be sliced like any other, but touching them faults. The functions here reach its values, and they take
// ordinary tensors too.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>

namespace drawbar::tensor {

struct Operand {
  at::Tensor values;  // may be undefined
  bool reads = true;
  bool writes = false;
};

// A job lists tensors that must be in memory together. No element may be in two jobs.
using Job = std::vector<Operand>;

// This callback gets the in-memory tensors of consecutive jobs, starting with the job `first`.
using JobWork = std::function<void(size_t first, const std::vector<std::vector<at::Tensor>>& values)>;

// lib/offload implements this interface.
class Disk {
 public:
  virtual ~Disk() = default;
  virtual at::Tensor zeros(int64_t count, at::ScalarType type) = 0;

  // Runs the jobs in order, with a few in memory at a time. They may have tensors of other disks too.
  virtual void run(const std::vector<Job>& jobs, const JobWork& work) = 0;

  // Runs a job of equally long tensors in parts that fit in memory. `first` is the part's first element.
  using PartWork = std::function<void(const std::vector<at::Tensor>& parts, int64_t first)>;
  virtual void run_in_parts(const Job& whole, const PartWork& work) = 0;
};

// The range of a file that an offloaded tensor's storage owns.
struct Extent {
  virtual ~Extent() = default;
  virtual Disk& disk() const = 0;
};

at::Tensor wrap_extent(std::unique_ptr<Extent> extent, void* address, int64_t count, at::ScalarType type);

// Returns null for a tensor in memory.
const Extent* extent_of(const at::Tensor& values);
inline bool is_on_disk(const at::Tensor& values) { return extent_of(values) != nullptr; }

void run_jobs(const std::vector<Job>& jobs, const JobWork& work);

// Returns the tensor itself if it is in memory, or else a copy in memory.
at::Tensor in_memory(const at::Tensor& values);

// Calls `work` to write the values, a part at a time. If `reads` is false, it must write every element.
void change(const at::Tensor& values, bool reads,
            const std::function<void(const at::Tensor& part, int64_t first)>& work);

// These work like LibTorch's copy_ or add_, zero_ and clone. The clone of an offloaded tensor is on the same disk.
void copy_values(const at::Tensor& to, const at::Tensor& from, bool add = false);
void zero(const at::Tensor& values);
at::Tensor clone(const at::Tensor& values);

}  // namespace drawbar::tensor
