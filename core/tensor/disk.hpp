// Flat tensors whose values lie in a file, for offload to NVMe. They have addresses, so that they can be cut like any
// other, but touching one faults. The functions here reach their values, and take tensors in memory too.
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

// Tensors that must be in memory together. No value may be in two jobs.
using Job = std::vector<Operand>;

// Gets the tensors of some jobs in a row, from the job `first` on.
using JobWork = std::function<void(size_t first, const std::vector<std::vector<at::Tensor>>& values)>;

// lib/offload implements it.
class Disk {
 public:
  virtual ~Disk() = default;
  virtual at::Tensor zeros(int64_t count, at::ScalarType type) = 0;

  // In order, with a few jobs in memory at a time. They may have tensors of other disks too.
  virtual void run(const std::vector<Job>& jobs, const JobWork& work) = 0;
};

// What such a tensor's storage owns.
struct Extent {
  virtual ~Extent() = default;
  virtual Disk& disk() const = 0;
};

at::Tensor wrap_extent(std::unique_ptr<Extent> extent, void* address, int64_t count, at::ScalarType type);

// Null for a tensor in memory.
const Extent* extent_of(const at::Tensor& values);
inline bool is_on_disk(const at::Tensor& values) { return extent_of(values) != nullptr; }

void run_jobs(const std::vector<Job>& jobs, const JobWork& work);

// The tensor itself, or else a copy.
at::Tensor in_memory(const at::Tensor& values);

// Has `work` write the values, a part at a time. Unless it `reads`, it must write all.
void change(const at::Tensor& values, bool reads,
            const std::function<void(const at::Tensor& part, int64_t first)>& work);

// As LibTorch's copy_ or add_, zero_ and clone. A clone lies where the original does.
void copy_values(const at::Tensor& to, const at::Tensor& from, bool add = false);
void zero(const at::Tensor& values);
at::Tensor clone(const at::Tensor& values);

}  // namespace drawbar::tensor
