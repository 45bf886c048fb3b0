// Gets backends from torch.distributed, and starts the ABI's collectives on them. LibTorch has no headers to make a
// Gloo backend with, so Drawbar's Python package registers an operator that does.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "communication/common/request.hpp"
#include "communication/common/waiting.hpp"

namespace drawbar::communication {

using Backend = c10::intrusive_ptr<c10d::Backend>;
using Work = c10::intrusive_ptr<c10d::Work>;

struct Backends {
  Backend for_host;
  Backend for_gpu;  // null unless the model is on a GPU
};

bool can_make_backends();

// All members of the group must call this with the same `key`, which must be unique among the job's groups.
Backends make_backends(const std::string& key, int rank, int size, Seconds timeout, drawbar_device device);

// Starts the collective and returns its Work, or null if there is no data to move.
Work start_on(c10d::Backend& backend, const Request& request, at::Device device);

}  // namespace drawbar::communication
