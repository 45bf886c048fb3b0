// The commands that need the Python package. They put it on the search paths, and become another program.
#include <unistd.h>

#include <cstring>

#include "cli/commands.hpp"
#include "drawbar/error.hpp"
#include "drawbar/util/files.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::cli {
namespace {

namespace fs = std::filesystem;

std::optional<fs::path> find_package() {
  const fs::path root = util::shared_folder().parent_path().parent_path();
  // The first path is that of a wheel, and the second that of a build folder.
  for (const fs::path& folder : {root, root / "python/drawbar"}) {
    if (fs::is_directory(folder / "_stand_in")) return folder;
  }
  return std::nullopt;
}

fs::path package_folder() {
  const std::optional<fs::path> folder = find_package();
  if (!folder)
    throw InputError("this Drawbar has no Python package; install that with pip, or build it with `tools/dev python`");
  return *folder;
}

// NOLINTBEGIN(concurrency-mt-unsafe): the command has one thread
void put_in_front(const char* variable, const fs::path& folder) {
  if (folder.string().find(':') != std::string::npos)
    throw InputError(folder.string() + ": a folder with a colon cannot be on PYTHONPATH; install Drawbar elsewhere");
  const char* others = std::getenv(variable);
  setenv(variable, (folder.string() + (others != nullptr && *others != '\0' ? ":" + std::string(others) : "")).c_str(),
         1);
}

[[noreturn]] void become(std::vector<std::string> words) {
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  execvp(arguments[0], arguments.data());
  throw InputError("cannot run " + util::quote(words[0]) + ": " + std::strerror(errno));
}

[[noreturn]] void become_module(const std::string& module, const std::vector<std::string>& arguments) {
  // A build folder has a link to the Python that it was built for. An installed package names its own.
  const fs::path built_for = package_folder().parent_path() / "built-for";
  const char* named = std::getenv("DRAWBAR_PYTHON");
  std::vector<std::string> words{named != nullptr ? named : "python3", "-m", module};
  if (fs::is_symlink(built_for)) {
    words[0] = fs::read_symlink(built_for);
    put_in_front("PYTHONPATH", built_for.parent_path());
  }
  std::ranges::copy(arguments, std::back_inserter(words));
  become(std::move(words));
}

void put_stand_in_in_front() {
  const fs::path folder = package_folder() / "_stand_in";
  put_in_front("PYTHONPATH", folder);
  put_in_front("PATH", folder / "bin");
}

}  // namespace

bool has_python_package() { return find_package().has_value(); }

int as_deepspeed(std::vector<std::string> words) {
  put_stand_in_in_front();
  become(std::move(words));
}

int verify(const VerifyRequest& request, std::vector<std::string> words) {
  put_stand_in_in_front();
  words.insert(words.begin(), {std::to_string(request.steps), request.json});
  become_module("drawbar._verify.command", words);
}

int plan(const PlanRequest& request) {
  // Nothing is imported from the current folder, which may be a downloaded model's.
  setenv("PYTHONSAFEPATH", "1", 1);
  using std::to_string;
  become_module(
      "drawbar._memory.command",
      {request.model, request.config, request.memory, request.dtype, request.nvme_path, to_string(request.ranks),
       to_string(request.hosts), to_string(request.tokens), to_string(request.batch), to_string(request.lora_rank),
       request.is_4_bit ? "1" : "0", request.is_on_gpu ? "1" : "0"});
}

void go_on_in_python(const std::vector<std::string>& arguments) {
  // Nothing is imported from the current folder, which may be a downloaded checkpoint's.
  setenv("PYTHONSAFEPATH", "1", 1);
  become_module("drawbar._checkpoint.commands", arguments);
}

void run_again_in_python(const std::vector<std::string>& arguments) { become_module("drawbar", arguments); }
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace drawbar::cli
