#include "drawbar/analyze.hpp"

#include <algorithm>
#include <atomic>
#include <future>
#include <numeric>

#include "data/index_file.hpp"
#include "drawbar/error.hpp"
#include "drawbar/util/log.hpp"
#include "drawbar/util/progress_bar.hpp"
#include "os/environment.hpp"

namespace drawbar {
namespace {

std::vector<int64_t> measure_all(size_t samples, const std::function<int64_t(size_t)>& metric, const std::string& name,
                                 int threads) {
  constexpr size_t chunk = 64;
  std::vector<int64_t> values(samples);
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    try {
      for (size_t first = next.fetch_add(chunk); first < samples; first = next.fetch_add(chunk)) {
        for (size_t sample = first; sample < std::min(samples, first + chunk); ++sample)
          values[sample] = metric(sample);
      }
    } catch (...) {
      next = samples;
      throw;
    }
  };
  std::vector<std::future<void>> workers(static_cast<size_t>(threads));
  for (std::future<void>& worker : workers) worker = std::async(std::launch::async, work);

  util::ProgressBar bar;
  const auto show = [&](size_t done, bool stays) {
    bar.show(name + ": " + std::to_string(done) + " of " + std::to_string(samples) + " samples",
             static_cast<double>(done) / static_cast<double>(samples), stays);
  };
  for (std::future<void>& worker : workers) {
    while (worker.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready) {
      if (bar.is_due()) show(std::min(next.load(), samples), false);
    }
    worker.get();
  }
  show(samples, true);
  return values;
}

// The row lengths of the percentile file, which joins neighbouring values' rows into about a hundred.
std::vector<int64_t> merge_rows(const std::vector<int64_t>& lengths) {
  const size_t joined = std::max<size_t>(1, lengths.size() / 100);
  std::vector<int64_t> merged((lengths.size() + joined - 1) / joined);
  for (size_t row = 0; row < lengths.size(); ++row) merged[row / joined] += lengths[row];
  return merged;
}

}  // namespace

MetricIndex analyze(size_t samples, const std::function<int64_t(size_t)>& metric, const std::string& name,
                    const std::filesystem::path& folder, int threads) {
  if (samples == 0) throw InputError("there are no samples to analyze");
  if (name.empty() || name.find_first_of("/.") != std::string::npos)
    throw InputError(util::quote(name) + " cannot name a metric; use a word without a dot or a slash");
  if (std::error_code error; !std::filesystem::create_directories(folder / name, error) && error)
    throw InputError((folder / name).string() + ": cannot make this folder: " + error.message());
  const std::vector<int64_t> values = measure_all(samples, metric, name, threads > 0 ? threads : os::usable_cores());

  std::vector<int64_t> order(samples);
  std::iota(order.begin(), order.end(), 0);
  const auto value_of = [&](int64_t sample) { return values[static_cast<size_t>(sample)]; };
  std::ranges::stable_sort(order, {}, value_of);
  std::vector<int64_t> distinct;
  std::vector<int64_t> lengths;
  for (const int64_t sample : order) {
    if (distinct.empty() || distinct.back() != value_of(sample)) {
      distinct.push_back(value_of(sample));
      lengths.push_back(0);
    }
    ++lengths.back();
  }
  const auto file = [&](const char* suffix) { return folder / name / (name + "_" + suffix); };
  data::write_index_file(file("sample_to_metric"), values);
  data::write_index_file(file("index_to_metric"), distinct);
  data::write_index_file(file("index_to_sample"), order, lengths);
  data::write_index_file(file("index_to_sample_percentile_merged"), order, merge_rows(lengths));
  return {file("index_to_sample"), file("index_to_metric"), distinct.front(), distinct.back()};
}

}  // namespace drawbar
