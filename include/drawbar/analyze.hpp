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

// Works out a difficulty for each sample, and writes DeepSpeed's index files for it into `folder`/`name`. `metric` is
// called on several threads at once: as many as there are cores, unless `threads` says. Call it from one process.
MetricIndex analyze(size_t samples, const std::function<int64_t(size_t sample)>& metric, const std::string& name,
                    const std::filesystem::path& folder, int threads = 0);

}  // namespace drawbar
