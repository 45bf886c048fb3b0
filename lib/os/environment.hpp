// What this process learns from its environment: its rank, its cores and where Drawbar is installed.
#pragma once

#include <filesystem>
#include <istream>
#include <optional>
#include <string>

namespace drawbar::os {

// What a launcher tells a rank through its environment.
struct Placement {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  std::string job;  // the same on all ranks of one host in one run
  bool is_launched = false;
};

// Throws InputError if the variables contradict each other.
Placement placement();

// Returns nothing if the environment variable is unset or empty.
std::optional<std::string> variable(const char* name);

// Throws InputError if the variables show several processes, but are of no launcher that `placement` knows.
void refuse_unknown_launcher();

// Returns the cgroups' CPU quota in cores, rounded up, if there is one. `memberships` has the text of
// /proc/self/cgroup.
std::optional<int> cpu_quota(const std::filesystem::path& mount, std::istream& memberships);

// Returns how many cores the affinity mask and the CPU quota allow.
int usable_cores();

// Returns the folder of libdrawbar. The plugins are in its subfolder "drawbar".
std::filesystem::path library_folder();

}  // namespace drawbar::os
