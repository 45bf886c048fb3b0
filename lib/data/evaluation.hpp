// Splits an evaluation set among the ranks, so that each sample counts exactly once.
#pragma once

#include "drawbar/loader.hpp"
#include "drawbar/process_group.hpp"

namespace drawbar::data {

// Returns the mean over all samples. All members must call this. `measure` gets at most `micro_batch` samples, and
// returns their mean.
double mean_over(size_t samples, size_t micro_batch, const ProcessGroup& group,
                 const std::function<at::Tensor(const detail::Indices&)>& measure);

}  // namespace drawbar::data
