#include "os/environment.hpp"

#include <sched.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <boost/dll/runtime_symbol_info.hpp>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "base/log_rank.hpp"
#include "drawbar/error.hpp"
#include "drawbar/machine.hpp"
#include "drawbar/util/files.hpp"
#include "drawbar/util/log.hpp"
#include "drawbar/world.hpp"

namespace drawbar {
namespace os {
namespace {

int number_in(const char* name, int otherwise, int lowest, int highest) {
  const std::optional<std::string> text = variable(name);
  if (!text) return otherwise;
  int value = 0;
  const char* end = text->data() + text->size();
  const auto parsed = std::from_chars(text->data(), end, value);
  if (parsed.ec != std::errc() || parsed.ptr != end || value < lowest || value > highest) {
    throw InputError(std::string("the variable ") + name + " is " + util::quote(*text) + "; set it to a number from " +
                     std::to_string(lowest) + " to " + std::to_string(highest) + ", or unset it");
  }
  return value;
}

// The names of a launcher's variables. That launcher started us if `marker` is set.
struct Launcher {
  const char* marker;
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
};

// Launchers may be nested, so the innermost comes first: Drawbar's, torchrun's or DeepSpeed's, then Open MPI's, MPICH's
// and Slurm's.
constexpr std::array launchers{
    Launcher{"WORLD_SIZE", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
    Launcher{"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
             "OMPI_COMM_WORLD_LOCAL_SIZE"},
    Launcher{"MPI_LOCALNRANKS", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
    Launcher{"SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID",
             "SLURM_STEP_TASKS_PER_NODE"},
};

// Slurm lists the tasks of all nodes, as in "4(x2),3".
int tasks_on_this_node(const char* name, int all) {
  std::istringstream list(variable(name).value_or(""));
  long node = number_in("SLURM_NODEID", 0, 0, all - 1);
  for (std::string item; std::getline(list, item, ',');) {
    const size_t repeat = item.find("(x");
    node -= repeat == std::string::npos ? 1 : std::strtol(&item[repeat + 2], nullptr, 10);
    if (node < 0) return static_cast<int>(std::clamp<long>(std::strtol(item.c_str(), nullptr, 10), 1, all));
  }
  return all;
}

// MPICH sets no job id. The ranks of one host share a proxy process, so its pid serves as one.
pid_t mpich_proxy() {
  ucred peer{};
  socklen_t size = sizeof(peer);
  return getsockopt(number_in("PMI_FD", -1, 0, INT32_MAX), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 ? peer.pid
                                                                                                       : getppid();
}

std::string job_name(const Launcher& launcher) {
  if (&launcher == launchers.data())
    return variable("DRAWBAR_JOB").value_or("port-" + variable("MASTER_PORT").value_or("none"));
  if (&launcher == &launchers.back())
    return "slurm-" + variable("SLURM_JOB_ID").value_or("") + "." + variable("SLURM_STEP_ID").value_or("");
  return "mpi-" + variable("PMIX_NAMESPACE").value_or(std::to_string(mpich_proxy()));
}

std::optional<Placement> given_placement;

// This runs when the library is loaded, since a warning may come before any engine exists.
[[gnu::constructor]] void tell_log_the_rank() { base::set_log_rank(rank); }

}  // namespace

std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

Placement placement() {
  if (given_placement) return *given_placement;
  constexpr int most_ranks = 1 << 20;
  const auto* found =
      std::ranges::find_if(launchers, [](const Launcher& launcher) { return variable(launcher.marker).has_value(); });
  const Launcher& launcher = found != launchers.end() ? *found : launchers[0];
  Placement place;
  place.size = number_in(launcher.size, 1, 1, most_ranks);
  place.rank = number_in(launcher.rank, 0, 0, place.size - 1);
  if (place.size > 1 && !variable(launcher.rank)) {
    throw InputError(std::string(launcher.size) + " is set but " + launcher.rank +
                     " is not; unset it, or start the program with `drawbar launch`");
  }
  if (&launcher == &launchers.back()) {
    place.local_size = tasks_on_this_node(launcher.local_size, place.size);
  } else if (variable(launcher.local_size)) {
    place.local_size = number_in(launcher.local_size, place.size, 1, place.size);
  } else {
    // DeepSpeed's variable counts the host's devices, of which a job may use fewer.
    place.local_size = std::min(place.size, number_in("LOCAL_SIZE", place.size, 1, most_ranks));
  }
  place.local_rank = number_in(launcher.local_rank, place.rank % place.local_size, 0, place.local_size - 1);
  place.job = job_name(launcher);
  // A lone task of Slurm's may be a shell, in which people start ranks of their own.
  place.is_launched = variable(launcher.rank) && (place.size > 1 || &launcher != &launchers.back());
  return place;
}

void refuse_unknown_launcher() {
  if (given_placement) return;
  if (std::ranges::any_of(launchers, [](const Launcher& launcher) { return variable(launcher.marker).has_value(); }))
    return;
  for (const auto& [name, fix] :
       {std::pair{"PMI_SIZE", "set RANK, WORLD_SIZE, LOCAL_RANK and LOCAL_WORLD_SIZE for each"},
        {"PET_NNODES", "start the program with `torchrun --no-python`, which reads the PET_ variables"}}) {
    if (variable(name).value_or("1") == "1") continue;
    throw InputError(
        std::string(name) + " is " + util::quote(*variable(name)) +
        ", so a launcher has started several processes, but none knows its place and each would train alone; " + fix +
        ", or unset " + name + " to train alone");
  }
}

std::optional<int> cpu_quota(const std::filesystem::path& mount, std::istream& memberships) {
  std::optional<int> lowest;
  // Each line is ID:CONTROLLERS:PATH. Version 2 of cgroups has no controllers there.
  for (std::string id, controllers, path;
       std::getline(std::getline(std::getline(memberships, id, ':'), controllers, ':'), path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    // The limits of all ancestors hold too. In a container, the mount itself is the container's group.
    for (auto group = std::filesystem::path(path).relative_path();; group = group.parent_path()) {
      const std::filesystem::path folder = mount / controllers / group;
      double quota = 0;
      double period = 0;
      if (controllers.empty()) {
        std::ifstream(folder / "cpu.max") >> quota >> period;
      } else {
        std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
        std::ifstream(folder / "cpu.cfs_period_us") >> period;
      }
      if (quota > 0 && period > 0)
        lowest = static_cast<int>(std::min<double>(lowest.value_or(INT32_MAX), std::ceil(quota / period)));
      if (group.empty()) break;
    }
  }
  return lowest;
}

int usable_cores() {
  cpu_set_t cores;
  const int allowed = sched_getaffinity(0, sizeof(cores), &cores) == 0
                          ? CPU_COUNT(&cores)
                          : static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
  std::ifstream memberships("/proc/self/cgroup");
  return std::min(allowed, cpu_quota("/sys/fs/cgroup", memberships).value_or(allowed));
}

std::filesystem::path library_folder() {
  return std::filesystem::weakly_canonical(boost::dll::this_line_location()).parent_path();
}

}  // namespace os

std::filesystem::path util::shared_folder() { return os::library_folder().parent_path() / "share/drawbar"; }

void set_placement(int rank, int size, int local_rank, int local_size, const std::string& job) {
  if (rank < 0 || rank >= size || local_rank < 0 || local_rank >= local_size || local_size > size)
    throw InputError("set_placement: each rank must be below its size, and the local size at most the whole");
  os::given_placement = {rank, size, local_rank, local_size, job, true};
}

int rank() { return os::placement().rank; }
int world_size() { return os::placement().size; }
int local_rank() { return os::placement().local_rank; }
int local_world_size() { return os::placement().local_size; }

bool is_launched() {
  os::refuse_unknown_launcher();
  return os::placement().is_launched;
}

}  // namespace drawbar
