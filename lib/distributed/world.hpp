// Connects the ranks that a launcher has started, and forms an engine's process groups from them.
#pragma once

#include "config/settings.hpp"
#include "drawbar/model_parallel.hpp"
#include "drawbar/process_group.hpp"
#include "tensor/communicator.hpp"

namespace drawbar::distributed {

// All ranks of the run call, and in the same order if they make several communicators.
tensor::Communicator join_world(const host::Choice& transport, drawbar_device device = {DRAWBAR_CPU, 0});

struct ProcessGroups {
  // All ranks call. Throws InputError if their configs differ.
  ProcessGroups(const config::Settings& settings, at::Device device, const ModelParallel& layout);

  tensor::Communicator communicator;
  ProcessGroup world;
  ProcessGroup data_parallel;
  ProcessGroup tensor_parallel;
};

}  // namespace drawbar::distributed
