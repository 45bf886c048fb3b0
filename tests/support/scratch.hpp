// Temporary folders, and running the built programs in them.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <string>
#include <vector>

namespace drawbar::test {

std::filesystem::path build_folder();
std::filesystem::path source_folder();

// Returns the transport for tests of several ranks: TEST_TRANSPORT if it is set, or else shm.
std::string transport();
bool has_mpi();

std::string read_text(const std::filesystem::path& file);

struct Result {
  int status = 0;
  std::string out;
  std::string err;
};

// A temporary folder to write files and run programs in.
class Scratch {
 public:
  Scratch();
  Scratch(Scratch&&) = delete;
  ~Scratch();

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(const std::filesystem::path& name) const { return path_ / name; }
  std::filesystem::path write(const std::filesystem::path& name, const std::string& content) const;

  // Runs a shell command line, with the built programs on PATH. Only one may run at a time.
  Result run(const std::string& command) const { return finish(start(command)); }
  pid_t start(const std::string& command) const;
  Result finish(pid_t pid) const;
  std::string output_so_far() const { return read_text(path_ / ".out"); }

 private:
  std::filesystem::path path_;
};

}  // namespace drawbar::test
