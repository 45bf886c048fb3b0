// Connects the ranks that a launcher has started, and forms an engine's process groups from them.
#pragma once

#include "config/settings.hpp"
#include "drawbar/model_parallel.hpp"
#include "drawbar/process_group.hpp"
#include "tensor/communicator.hpp"

namespace drawbar::distributed {

// Creates a communicator of all ranks. Every rank must call this, and in the same order if they make several.
tensor::Communicator join_world(const host::Choice& transport, drawbar_device device = {DRAWBAR_CPU, 0});

struct ProcessGroups {
  // All ranks must construct this together. Throws InputError if their configs differ.
  ProcessGroups(const config::Settings& settings, at::Device device, const ModelParallel& layout);

  tensor::Communicator communicator;
  ProcessGroup world;
  ProcessGroup data_parallel;
  ProcessGroup same_samples;  // the ranks of both of the next two
  ProcessGroup tensor_parallel;
  ProcessGroup sequence_parallel;
};

}  // namespace drawbar::distributed
