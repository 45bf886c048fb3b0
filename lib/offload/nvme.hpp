// The disk that an "nvme_path" names. Threads read ahead of the work on its tensors, and write behind it.
#pragma once

#include <c10/core/thread_pool.h>

#include "config/nvme_keys.hpp"
#include "offload/swap_file.hpp"
#include "tensor/disk.hpp"

namespace drawbar::offload {

class Nvme final : public tensor::Disk, public std::enable_shared_from_this<Nvme> {
 public:
  explicit Nvme(const config::NvmePath& path);

  SwapFile& file() { return file_; }

  at::Tensor zeros(int64_t count, at::ScalarType type) override;
  void run(const std::vector<tensor::Job>& jobs, const tensor::JobWork& work) override;
  void run_in_parts(const tensor::Job& whole, const PartWork& work) override;

 private:
  SwapFile file_;
  int64_t request_bytes_;
  c10::ThreadPool threads_;
};

}  // namespace drawbar::offload
