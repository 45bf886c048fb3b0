#include "data/evaluation.hpp"

#include <numeric>

namespace drawbar::data {

double own_sum(size_t samples, size_t micro_batch, const ProcessGroup& group,
               const std::function<at::Tensor(const detail::Indices&)>& measure) {
  double sum = 0;
  for (size_t round = 0; round < samples; round += micro_batch * static_cast<size_t>(group.size())) {
    const size_t first = std::min(samples, round + (micro_batch * static_cast<size_t>(group.rank())));
    const size_t count = std::min(micro_batch, samples - first);
    // A rank with nothing left still runs the model, which may hold collectives of its own.
    detail::Indices indices(std::max<size_t>(count, 1));
    std::iota(indices.begin(), indices.end(), count > 0 ? first : 0);
    const auto mean = measure(indices).item<double>();
    if (count > 0) sum += mean * static_cast<double>(count);
  }
  return sum;
}

}  // namespace drawbar::data
