#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace drawbar {

struct SaveOptions {
  std::string tag{};        // a later checkpoint with the same tag replaces this one
  std::string user_json{};  // the program's own state, which comes back as it is
  int keep = 0;             // how many checkpoints without a tag stay in the folder; 0 is all
};

// The latest checkpoint, unless a step or a tag is given.
struct LoadOptions {
  std::optional<int64_t> step{};
  std::string tag{};
  bool weights_only = false;  // and buffers; the steps, the optimizer's state and all else stay as they are
};

struct Checkpoint {
  std::filesystem::path folder;
  int64_t step;
  std::string tag;
  std::string user_json;
};

// From now on, SIGTERM, SIGINT and SIGHUP only set Engine::stop_signal, and a closed pipe does not end the process. A
// second Ctrl-C ends it, and so does a SIGTERM or SIGINT that comes 5 seconds or more after the first.
void catch_stop_signals();

}  // namespace drawbar
