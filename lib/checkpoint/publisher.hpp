// Puts a new checkpoint into a run's folder, and removes those that it replaces. Only rank 0 uses it.
#pragma once

#include <set>

#include "checkpoint/run_folder.hpp"
#include "drawbar/checkpoint.hpp"

namespace drawbar::checkpoint {

// A folder gets its final name only when its checkpoint is complete, and loses that name before its files are deleted.
// So a crash at any time leaves a checkpoint to load. Files that the program has put into a checkpoint's folder stay
// there.
class Publisher {
 public:
  // The options and the manifest must outlive the publisher.
  Publisher(std::filesystem::path run, const SaveOptions& options, const Manifest& manifest)
      : path_(std::move(run)), options_(&options), manifest_(&manifest) {}

  // Makes the draft: the folder that the ranks write into.
  std::filesystem::path begin() const;

  // Writes the manifest, gives the draft its name and prunes the run. Returns the checkpoint's folder.
  std::filesystem::path publish(const std::filesystem::path& draft) const;

  void abandon(const std::filesystem::path& draft) const;

 private:
  using Checksums = std::set<std::string>;

  bool is_numbered() const;
  std::string folder_name() const;
  void refuse_other_run() const;
  void prune(const std::filesystem::path& saved, Checksums& frozen_files) const;
  void tidy_up(const std::function<void()>& work) const;

  std::filesystem::path path_;
  const SaveOptions* options_;
  const Manifest* manifest_;
};

}  // namespace drawbar::checkpoint
