// Clean-up of a file that OpenMP leaves behind when a process is killed.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <string>

namespace drawbar::os {

// LLVM's OpenMP marks each process with a file in /dev/shm, to notice a second copy of itself, and removes it only at a
// normal exit. Once the libraries are loaded, it has no more use.
inline void remove_openmp_marker(pid_t pid) {
  shm_unlink(("/__KMP_REGISTERED_LIB_" + std::to_string(pid) + "_" + std::to_string(getuid())).c_str());
}

}  // namespace drawbar::os
