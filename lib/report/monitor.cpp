#include "report/monitor.hpp"

#include <unistd.h>

#include <boost/algorithm/string/replace.hpp>
#include <charconv>
#include <chrono>
#include <cstring>
#include <fstream>
#include <set>
#include <sstream>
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

// Removes an earlier run's last rows, from `first_step` on, and a row that a kill has cut short. If no row would stay,
// this run has not resumed that one, so the whole file is kept under another name.
void drop_outdated_rows(const fs::path& file, int64_t first_step) {
  std::error_code ignored;  // a file that cannot be changed cannot be written either, which is reported
  if (!fs::is_regular_file(file, ignored)) return;
  std::ostringstream content;
  content << std::ifstream(file, std::ios::binary).rdbuf();
  const std::string text = std::move(content).str();
  size_t kept = text.rfind('\n') + 1;
  bool keeps_a_row = false;
  while (kept > 1 && !keeps_a_row) {
    const size_t start = text.rfind('\n', kept - 2) + 1;
    int64_t step = 0;
    if (std::from_chars(text.data() + start, text.data() + kept, step).ec != std::errc()) break;
    keeps_a_row = step < first_step;
    if (!keeps_a_row) kept = start;
  }
  if (kept == text.size()) return;
  if (keeps_a_row) return fs::resize_file(file, kept, ignored);
  int number = 1;
  const auto other_name = [&] { return file.string() + "." + std::to_string(number); };
  while (fs::exists(other_name(), ignored)) ++number;
  fs::rename(file, other_name(), ignored);
}

// The files and their headers are named as DeepSpeed names them. A program's own figures may count other steps than
// samples, so each file is cut at the first step that it gets.
Writer csv_writer(const fs::path& folder) {
  return [folder, begun = std::set<fs::path>()](const std::vector<Figure>& figures, int64_t /*first*/) mutable {
    for (const auto& [tag, value, step] : figures) {
      std::string name = tag;
      std::ranges::replace_if(name, [](char letter) { return letter == '/' || letter == ' ' || letter == '\0'; }, '_');
      const fs::path file = folder / (name + ".csv");
      if (begun.insert(file).second) drop_outdated_rows(file, step);
      std::error_code absent;
      const bool is_new = fs::is_empty(file, absent) || absent;
      const std::string header = is_new ? "step," + csv_cell(tag.substr(tag.rfind('/') + 1)) + "\n" : "";
      std::array<char, 32> digits{};
      std::to_chars(digits.begin(), digits.end(), value);
      append(file, header + std::to_string(step) + "," + digits.data() + "\n");
    }
  };
}

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

// TensorBoard reads a folder's files in the order of their names.
Writer event_writer(const fs::path& folder) {
  return [folder, file = fs::path()](const std::vector<Figure>& figures, int64_t first_new_sample) mutable {
    const double now = seconds_now();
    std::string bytes = file.empty() ? opening_events(now, first_new_sample) : "";
    if (file.empty()) file = folder / ("events.out.tfevents." + std::to_string(now) + "." + std::to_string(getpid()));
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
  return monitor.block == "tensorboard" ? event_writer(folder) : csv_writer(folder);
}

}  // namespace drawbar::report
