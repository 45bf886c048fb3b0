// Splits an evaluation set among the ranks, so that each sample counts exactly once.
#pragma once

#include "drawbar/loader.hpp"
#include "drawbar/process_group.hpp"

namespace drawbar::data {

// Returns the sum over this rank's samples. `measure` gets at most `micro_batch` samples, and returns their mean.
double own_sum(size_t samples, size_t micro_batch, const ProcessGroup& group,
               const std::function<at::Tensor(const detail::Indices&)>& measure);

}  // namespace drawbar::data
