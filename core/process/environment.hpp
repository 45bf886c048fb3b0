#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace drawbar::process {

// What a launcher tells a rank through its environment.
struct Placement {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  std::string job;  // the same on all ranks of one run
};

// Throws InputError if the variables contradict each other.
Placement placement();

// Nothing if the variable is unset or empty.
std::optional<std::string> variable(const char* name);

int usable_cores();

// The folder of libdrawbar, beside which the plugins and shared files are installed.
std::filesystem::path library_folder();

}  // namespace drawbar::process
