#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

namespace drawbar {

struct MetricIndex {
  std::filesystem::path index_to_sample;  // for the config's "index_to_sample_path"
  std::filesystem::path index_to_metric;
  int64_t lowest;
  int64_t highest;
};

// Computes each sample's difficulty, and writes DeepSpeed's index files into `folder`/`name`. `metric` is called on
// `threads` threads at once, or on one per core if that is 0. Call this from one process only.
MetricIndex analyze(size_t samples, const std::function<int64_t(size_t sample)>& metric, const std::string& name,
                    const std::filesystem::path& folder, int threads = 0);

}  // namespace drawbar
