#include "report/monitor.hpp"

#include <unistd.h>

#include <charconv>
#include <chrono>
#include <cstring>
#include <fstream>
#include <utility>

#include "drawbar/util/log.hpp"
#include "report/events.hpp"

namespace drawbar::report {
namespace {

namespace fs = std::filesystem;

// The file is opened each time, so it is whole whenever the run ends.
void append(const fs::path& file, const std::string& bytes) {
  if (!(std::ofstream(file, std::ios::app | std::ios::binary) << bytes << std::flush))
    util::warn(file.string() + ": cannot write it, so the run goes on without: " + std::strerror(errno));
}

void write_csv(const fs::path& folder, int64_t samples, const Figures& figures) {
  for (const auto& [name, value] : figures) {
    const fs::path file = folder / ("Train_Samples_" + name + ".csv");
    std::error_code absent;
    const bool is_new = fs::is_empty(file, absent) || absent;
    std::array<char, 32> digits{};
    std::to_chars(digits.begin(), digits.end(), value);
    append(file, (is_new ? "step," + name + "\n" : "") + std::to_string(samples) + "," + digits.data() + "\n");
  }
}

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

// TensorBoard reads a folder's files in the order of their names.
Writer event_writer(const fs::path& folder) {
  const std::string name = "events.out.tfevents." + std::to_string(seconds_now()) + "." + std::to_string(getpid());
  return [file = folder / name, is_first = true](int64_t samples, const Figures& figures) mutable {
    const double now = seconds_now();
    std::string bytes = std::exchange(is_first, false) ? opening_events(now, samples) : "";
    for (const auto& [figure, value] : figures) bytes += scalar_event(now, samples, "Train/Samples/" + figure, value);
    append(file, bytes);
  };
}

}  // namespace

Writer open_monitor(const config::Monitor& monitor) {
  const fs::path folder = fs::absolute(fs::path(".") / monitor.folder).lexically_normal();
  std::error_code error;
  fs::create_directories(folder, error);
  if (error || access(folder.c_str(), W_OK) != 0) {
    throw InputError(monitor.origin + ": " + util::quote(monitor.block) + " cannot write to " +
                     util::quote(folder.string()) + ": " + (error ? error.message() : std::strerror(errno)) +
                     "; change its \"output_path\"");
  }
  return monitor.block == "tensorboard" ? event_writer(folder) : std::bind_front(write_csv, folder);
}

}  // namespace drawbar::report
