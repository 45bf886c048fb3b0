// Stores a run's frozen weights once. Each rank's file is named by its checksum, so changed weights get a new one.
#pragma once

#include "checkpoint/manifest.hpp"
#include "engine/sharded_model.hpp"

namespace drawbar::checkpoint {

class FrozenFiles {
 public:
  // Writes the frozen-weight files that `folder` lacks, by way of the checkpoint's `draft` folder, and returns the
  // files of all ranks. All ranks must call this.
  std::vector<Manifest::File> store(const engine::ShardedModel& model, const std::filesystem::path& folder,
                                    const std::filesystem::path& draft);

 private:
  // The path and modification time of this rank's file when it was last verified. It need not be read again while those
  // stay the same.
  std::pair<std::filesystem::path, std::filesystem::file_time_type> verified_;
};

// Returns the checksum of the file that this rank would store, or "" if it would store none.
std::string checksum_of_frozen(const engine::ShardedModel& model);

// `describe_file` encodes a file's size and checksum as text to send to other ranks. `described_files` decodes such
// texts, and skips empty ones.
std::string describe_file(const std::filesystem::path& file, const std::string& checksum);
std::vector<Manifest::File> described_files(const std::vector<std::string>& texts);

}  // namespace drawbar::checkpoint
