// Runs a command with the stand-in for DeepSpeed at the front of PYTHONPATH and PATH.
#include <unistd.h>

#include <cstring>

#include "cli/commands.hpp"
#include "drawbar/error.hpp"
#include "drawbar/util/files.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::cli {
namespace {

namespace fs = std::filesystem;

fs::path stand_in_folder() {
  const fs::path root = util::shared_folder().parent_path().parent_path();
  // The first path is that of a wheel, and the second that of a build folder.
  for (const fs::path& folder : {root / "_stand_in", root / "python/drawbar/_stand_in"}) {
    if (fs::is_directory(folder)) return folder;
  }
  throw InputError("this Drawbar has no Python package; install that with pip, or use `tools/dev as-deepspeed`");
}

// NOLINTBEGIN(concurrency-mt-unsafe): the command has one thread
void put_in_front(const char* variable, const fs::path& folder) {
  const char* others = std::getenv(variable);
  setenv(variable, (folder.string() + (others != nullptr && *others != '\0' ? ":" + std::string(others) : "")).c_str(),
         1);
}

}  // namespace

int as_deepspeed(std::vector<std::string> words) {
  const fs::path folder = stand_in_folder();
  if (folder.string().find(':') != std::string::npos)
    throw InputError(folder.string() + ": a folder with a colon cannot be on PYTHONPATH; install Drawbar elsewhere");
  put_in_front("PYTHONPATH", folder);
  put_in_front("PATH", folder / "bin");
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  execvp(arguments[0], arguments.data());
  throw InputError("cannot run " + util::quote(words[0]) + ": " + std::strerror(errno));
}
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace drawbar::cli
