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

// Nothing if the variable is unset or empty.
std::optional<std::string> variable(const char* name);

// Throws InputError if the variables show several processes, but are of no launcher that `placement` knows.
void refuse_unknown_launcher();

// The cores' worth of time that cgroups allow, rounded up, if they limit it. `memberships` reads as /proc/self/cgroup.
std::optional<int> cpu_quota(const std::filesystem::path& mount, std::istream& memberships);

// By the affinity mask and that quota.
int usable_cores();

// Where libdrawbar lies. The plugins are in its subfolder "drawbar".
std::filesystem::path library_folder();

}  // namespace drawbar::os
