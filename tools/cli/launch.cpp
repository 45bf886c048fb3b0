#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "cli/commands.hpp"
#include "drawbar/error.hpp"
#include "process/environment.hpp"
#include "process/launcher.hpp"
#include "process/log.hpp"

namespace drawbar::cli {

int launch(int ranks, const std::vector<std::string>& command) {
  return process::conclude(process::run_ranks(ranks, [&]() -> int {
    setenv("OMP_NUM_THREADS", std::to_string(std::max(1, process::usable_cores() / ranks)).c_str(), 0);
    std::vector<std::string> words = command;
    std::vector<char*> arguments(words.size() + 1);
    std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
    execvp(arguments[0], arguments.data());
    const std::string reason = std::strerror(errno);
    throw InputError("cannot run " + process::quote(command[0]) + ": " + reason + "; give its path, as in ./program");
  }));
}

}  // namespace drawbar::cli
