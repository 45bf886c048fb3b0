#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace drawbar {

struct Checkpoint {
  std::filesystem::path folder;
  int64_t step;
  std::string tag;
  std::string user_json;
  std::map<std::string, std::string> attachments{};  // of a load: those that it asked for and found
};

struct SaveOptions {
  std::string tag{};        // its folder's name, in place of global_stepN; a later checkpoint of that name replaces it
  std::string user_json{};  // the program's own state, which comes back as it is
  int keep = 0;             // how many checkpoints without a tag stay in the folder; 0 is all

  // Any bytes of this rank's, by name. No two ranks may use one name.
  std::map<std::string, std::string_view> attachments{};

  bool excludes_frozen = false;     // parameters that were frozen at the start; only a load that is not strict takes it
  bool allows_within_step = false;  // that step's gradients are not saved, and a resume begins it again
  bool allows_other_runs = false;   // in the folder
  bool becomes_latest = true;       // the file `latest` names it, so that a load without a tag takes it

  // Its folder gets a name such as 000003-step-200, which counts the saves, so that no other checkpoint is replaced.
  bool is_numbered = false;
};

// The latest checkpoint, unless a step or a tag is given.
struct LoadOptions {
  std::optional<int64_t> step{};
  std::string tag{};
  bool weights_only = false;  // and buffers; the steps, the optimizer's state and all else stay as they are

  std::vector<std::string> attachments{};  // the names of those that this rank wants, whichever rank has saved them

  // Called on each rank before anything is changed. A text that is not empty refuses the checkpoint, and says why.
  std::function<std::string(const Checkpoint&)> check{};

  bool is_strict = true;            // else tensors that only the model or only the checkpoint has are passed over
  bool restarts_optimizer = false;  // its state starts from zero, and all else is resumed
  bool allows_other_batch = false;  // with a warning, unless a curriculum has picked the loader's samples
};

// From now on, SIGTERM, SIGINT and SIGHUP only set Engine::stop_signal, and a closed pipe does not end the process. A
// second Ctrl-C ends it, and so does a SIGTERM or SIGINT that comes 5 seconds or more after the first.
void catch_stop_signals();

}  // namespace drawbar
