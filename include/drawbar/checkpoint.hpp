#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace drawbar {

struct ForeignCheckpoint;

struct Checkpoint {
  std::filesystem::path folder;
  int64_t step;
  std::string tag;
  std::string user_json;
  std::map<std::string, std::string> attachments{};  // after a load: the requested attachments that were found

  // After a decoupled save: ready once this rank has done its part, or holds why it could not. It outlives the engine.
  std::shared_future<void> written{};
};

struct SaveOptions {
  std::string tag{};        // the folder's name, instead of global_stepN; reusing a tag replaces its checkpoint
  std::string user_json{};  // the program's own state, which a load returns unchanged
  int keep = 0;             // how many untagged checkpoints to keep; 0 keeps all

  // Named byte strings that this rank stores in the checkpoint. No two ranks may use the same name.
  std::map<std::string, std::string_view> attachments{};

  bool excludes_frozen = false;     // omits the initially frozen parameters; the load must then not be strict
  bool allows_within_step = false;  // the accumulated gradients are not saved, and a resume repeats the step
  bool allows_other_runs = false;   // permits a folder that holds another run's checkpoints
  bool becomes_latest = true;       // writes the file `latest`, so that a load without a tag finds it

  // Names the folder like 000003-step-200, where the first number counts the saves, so that no other checkpoint is
  // replaced.
  bool is_numbered = false;

  bool is_blocking = false;  // waits for the files, even if the config has "checkpoint.writer.decoupled"
};

// A load takes the latest checkpoint, unless a step or a tag is given.
struct LoadOptions {
  std::optional<int64_t> step{};
  std::string tag{};
  bool weights_only = false;  // loads only parameters and buffers, and not the step count or the optimizer's state

  std::vector<std::string> attachments{};  // the attachments that this rank wants, whichever rank has saved them

  // Called on each rank before anything is changed. To refuse the checkpoint, it returns the reason, and else "".
  std::function<std::string(const Checkpoint&)> check{};

  bool is_strict = true;            // if false, tensors that only the model or only the checkpoint has are skipped
  bool restarts_optimizer = false;  // resets the optimizer's state to zero, and resumes everything else
  bool allows_other_batch = false;  // another global batch is only a warning, unless a curriculum picks the samples

  // A checkpoint of another engine's, which is loaded in place of the folder's. See checkpoint_reader.hpp.
  std::shared_ptr<const ForeignCheckpoint> foreign{};
};

// From now on, SIGTERM, SIGINT and SIGHUP only set Engine::stop_signal, and a closed pipe does not end the process. A
// second Ctrl-C ends it, and so does a SIGTERM or SIGINT that comes 5 seconds or more after the first.
void catch_stop_signals();

// For a helper process, such as a loader's worker: only its owner's SIGTERM ends it, and Ctrl-C does not. A signal to
// the whole job then leaves the owner time to save.
void leave_stop_signals_to(int owner_process);

}  // namespace drawbar
