// Finds, publishes and prunes the checkpoints in a run's folder.
#pragma once

#include "checkpoint/manifest.hpp"

namespace drawbar::checkpoint {

// The checkpoints of one run, each in a folder such as 000003-step-200. The first number counts the saves, so the
// latest is known even after going back. A folder gets its name only when it is whole, and loses it before it is taken
// apart.
class RunFolder {
 public:
  explicit RunFolder(std::filesystem::path path) : path_(std::move(path)) {}

  bool is_one_checkpoint() const;

  // The latest checkpoint of that step and tag, where given. Nothing if neither is given and there is none. The
  // folder of one checkpoint stands for itself, also if that is damaged. In DeepSpeed's layout, it is the one in the
  // subfolder that the tag or the file `latest` names.
  std::optional<std::filesystem::path> find(std::optional<int64_t> step, const std::string& tag) const;

  // The oldest first.
  std::vector<std::filesystem::path> list() const;

  // Makes the folder that a checkpoint is written into. Throws InputError if the others are not of `run`, if given.
  std::filesystem::path begin(const std::string& run, int64_t step) const;

  // Writes the manifest, and returns the checkpoint's folder.
  static std::filesystem::path publish(const std::filesystem::path& draft, const Manifest& manifest);

  // Removes drafts, checkpoints whose tag has been used again, and all but the last `keep` without a tag, unless that
  // is 0. Those beyond `step` are from before the run went back, and stay until it has passed them. A file of frozen
  // weights goes with the last checkpoint that uses it.
  void prune(int keep, int64_t step, bool has_new_tag, const std::filesystem::path& frozen_folder) const;

 private:
  struct Entry {
    std::filesystem::path folder;
    int64_t serial;
    int64_t step;
    bool is_draft;
  };

  std::optional<std::filesystem::path> subfolder_for(const std::string& tag) const;

  // The latest first.
  std::vector<Entry> entries() const;

  std::filesystem::path path_;
};

}  // namespace drawbar::checkpoint
