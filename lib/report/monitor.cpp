#include "report/monitor.hpp"

#include <unistd.h>

#include <boost/algorithm/string/replace.hpp>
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

// The file is reopened for each write, so that it is complete whenever the run ends.
void append(const fs::path& file, const std::string& bytes) {
  if (!(std::ofstream(file, std::ios::app | std::ios::binary) << bytes << std::flush))
    util::warn(file.string() + ": cannot write it, so the run goes on without: " + std::strerror(errno));
}

// A spreadsheet would run a cell that starts like a formula.
std::string csv_cell(std::string text) {
  if (text.find_first_of("=+-@\t\r") == 0) text.insert(0, "'");
  if (text.find_first_of(",\"\r\n") == std::string::npos) return text;
  return '"' + boost::replace_all_copy(text, "\"", "\"\"") + '"';
}

// The files and their headers are named as DeepSpeed names them.
void write_csv(const fs::path& folder, const std::vector<Figure>& figures, int64_t /*first_new_sample*/) {
  for (const auto& [tag, value, step] : figures) {
    std::string name = tag;
    std::ranges::replace_if(name, [](char letter) { return letter == '/' || letter == ' ' || letter == '\0'; }, '_');
    const fs::path file = folder / (name + ".csv");
    std::error_code absent;
    const bool is_new = fs::is_empty(file, absent) || absent;
    const std::string header = is_new ? "step," + csv_cell(tag.substr(tag.rfind('/') + 1)) + "\n" : "";
    std::array<char, 32> digits{};
    std::to_chars(digits.begin(), digits.end(), value);
    append(file, header + std::to_string(step) + "," + digits.data() + "\n");
  }
}

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

// TensorBoard reads a folder's files in the order of their names.
Writer event_writer(const fs::path& folder) {
  const std::string name = "events.out.tfevents." + std::to_string(seconds_now()) + "." + std::to_string(getpid());
  return [file = folder / name, is_first = true](const std::vector<Figure>& figures, int64_t first_new_sample) mutable {
    const double now = seconds_now();
    std::string bytes = std::exchange(is_first, false) ? opening_events(now, first_new_sample) : "";
    for (const auto& [tag, value, step] : figures) bytes += scalar_event(now, step, tag, value);
    append(file, bytes);
  };
}

}  // namespace

Writer open_monitor(const config::Monitor& monitor) {
  const fs::path folder = fs::absolute(fs::path(".") / monitor.folder).lexically_normal();
  std::error_code error;
  fs::create_directories(folder, error);
  if (error || ::access(folder.c_str(), W_OK) != 0) {
    throw InputError(monitor.origin + ": " + util::quote(monitor.block) + " cannot write to " +
                     util::quote(folder.string()) + ": " + (error ? error.message() : std::strerror(errno)) +
                     "; change its \"output_path\"");
  }
  return monitor.block == "tensorboard" ? event_writer(folder) : std::bind_front(write_csv, folder);
}

}  // namespace drawbar::report
