// Shares an evaluation set out among the ranks, so that each sample counts exactly once.
#pragma once

#include "drawbar/loader.hpp"
#include "drawbar/process_group.hpp"

namespace drawbar::data {

// All members call. `measure` returns the mean over the samples that it is given, `micro_batch` of them at most.
double mean_over(size_t samples, size_t micro_batch, const ProcessGroup& group,
                 const std::function<at::Tensor(const detail::Indices&)>& measure);

}  // namespace drawbar::data
