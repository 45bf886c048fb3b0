#include "process/environment.hpp"

#include <sched.h>
#include <unistd.h>

#include <boost/dll/runtime_symbol_info.hpp>
#include <charconv>
#include <cstdlib>

#include "drawbar/error.hpp"
#include "drawbar/world.hpp"
#include "process/log.hpp"

namespace drawbar {
namespace process {
namespace {

int number_in(const char* name, int otherwise, int lowest, int highest) {
  const std::optional<std::string> text = variable(name);
  if (!text) return otherwise;
  int value = 0;
  const char* end = text->data() + text->size();
  const auto parsed = std::from_chars(text->data(), end, value);
  if (parsed.ec != std::errc() || parsed.ptr != end || value < lowest || value > highest) {
    throw InputError(std::string("the variable ") + name + " is " + quote(*text) + "; set it to a number from " +
                     std::to_string(lowest) + " to " + std::to_string(highest) + ", or unset it");
  }
  return value;
}

}  // namespace

std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

Placement placement() {
  constexpr int most_ranks = 1 << 20;
  Placement place;
  place.size = number_in("WORLD_SIZE", 1, 1, most_ranks);
  place.rank = number_in("RANK", 0, 0, place.size - 1);
  place.local_size = number_in("LOCAL_WORLD_SIZE", place.size, 1, place.size);
  place.local_rank = number_in("LOCAL_RANK", place.rank % place.local_size, 0, place.local_size - 1);
  if (place.size > 1 && !variable("RANK")) {
    throw InputError("WORLD_SIZE is set but RANK is not; unset it, or start the program with `drawbar launch`");
  }
  place.job = variable("DRAWBAR_JOB").value_or("port-" + variable("MASTER_PORT").value_or("none"));
  return place;
}

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores)
                                                          : static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
}

std::filesystem::path library_folder() {
  return std::filesystem::weakly_canonical(boost::dll::this_line_location()).parent_path();
}

std::filesystem::path shared_folder() { return library_folder().parent_path() / "share/drawbar"; }

}  // namespace process

int rank() { return process::placement().rank; }
int world_size() { return process::placement().size; }

}  // namespace drawbar
