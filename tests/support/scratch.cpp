#include "support/scratch.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "os/environment.hpp"

namespace drawbar::test {

namespace fs = std::filesystem;

fs::path build_folder() { return os::library_folder().parent_path(); }

std::filesystem::path source_folder() { return SOURCE_FOLDER; }

std::string transport() { return os::variable("TEST_TRANSPORT").value_or("shm"); }
bool has_mpi() { return fs::exists(build_folder() / "lib/drawbar/communication_mpi.so"); }

std::string read_text(const fs::path& file) {
  std::ostringstream text;
  text << std::ifstream(file, std::ios::binary).rdbuf();
  return text.str();
}

Scratch::Scratch() {
  std::string pattern = fs::temp_directory_path() / "drawbar-test-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot make " + pattern);
  path_ = pattern;
}

Scratch::~Scratch() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

fs::path Scratch::write(const fs::path& name, const std::string& content) const {
  fs::create_directories((path_ / name).parent_path());
  std::ofstream(path_ / name, std::ios::binary) << content;
  return path_ / name;
}

pid_t Scratch::start(const std::string& command) const {
  write(".out", "");
  const std::string script = "exec </dev/null >.out 2>.err; " + command;
  const pid_t pid = fork();
  if (pid < 0) throw std::runtime_error("cannot fork");
  if (pid > 0) return pid;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  fs::current_path(path_);
  setenv("PATH", ((build_folder() / "bin").string() + ":" + os::variable("PATH").value_or("")).c_str(), 1);
  execl("/bin/sh", "sh", "-c", script.c_str(), nullptr);
  _exit(1);
}

Result Scratch::finish(pid_t pid) const {
  int status = 0;
  waitpid(pid, &status, 0);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status), output_so_far(), read_text(path_ / ".err")};
}

}  // namespace drawbar::test
