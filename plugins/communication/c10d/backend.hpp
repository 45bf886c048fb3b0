// Gets backends from torch.distributed, and starts the ABI's collectives on them. LibTorch has no headers to make a
// Gloo backend with, so Drawbar's Python package registers operators that do.
#pragma once

#include <drawbar/sdk/plugin.hpp>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "communication/common/request.hpp"

namespace drawbar::communication {

using Backend = c10::intrusive_ptr<c10d::Backend>;
using Work = c10::intrusive_ptr<c10d::Work>;

bool can_make_backends();

// All members of a group must call these together. Without a timeout, they take that of torch's default group.
// A Gloo backend is new, and its `key` must be unique among the job's groups.
Backend connect_hosts(const std::string& key, int rank, int size, std::optional<double> timeout_s);

// All groups with the same members, as global ranks, share one NCCL backend.
Backend connect_gpus(const std::vector<int>& members, int rank, at::Device gpu, std::optional<double> timeout_s);

// Starts the collective and returns its Work, or null if there is no data to move.
Work start_on(c10d::Backend& backend, const Request& request, at::Device device);

}  // namespace drawbar::communication
