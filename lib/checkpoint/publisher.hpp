// Puts a new checkpoint into a run's folder, and removes those that it replaces. One rank does that for each folder.
#pragma once

#include "checkpoint/run_folder.hpp"
#include "drawbar/checkpoint.hpp"

namespace drawbar::checkpoint {

// A folder gets its final name only when its checkpoint is complete, and loses that name before its files are deleted.
// So a crash at any time leaves a checkpoint to load. Files that the program has put into a checkpoint's folder stay
// there. It prints nothing, so another thread may publish.
class Publisher {
 public:
  Publisher(const std::filesystem::path& run, const SaveOptions& options);

  const std::filesystem::path& run_folder() const { return path_; }

  // Returns the name of the checkpoint's folder.
  std::string name_for(int64_t steps) const;

  // The draft is the folder that the ranks write into. `begin` makes it, and `draft_for` only says where it is.
  std::filesystem::path begin(const std::string& name, const Manifest& manifest) const;
  std::filesystem::path draft_for(const std::string& name) const;

  // Writes the manifest, gives the draft its name and prunes the run. Returns a warning, or "".
  std::string publish(const std::string& name, const Manifest& manifest) const;

 private:
  bool is_numbered() const;
  std::filesystem::path folder_for(const std::string& name) const;
  void refuse_other_run(const Manifest& saved) const;
  void prune(const std::filesystem::path& folder, const Manifest& saved) const;

  std::filesystem::path path_;  // absolute, since the program may change its directory during a decoupled save
  SaveOptions options_;
};

// Links the files of the checkpoint `previous` into the draft, where they outlast its deletion.
void keep_previous(const std::filesystem::path& previous, const std::filesystem::path& draft);

// Removes what a failed save has written, as far as that is possible.
void abandon(const std::filesystem::path& draft);

}  // namespace drawbar::checkpoint
