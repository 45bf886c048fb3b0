// Stores a run's frozen weights once. Each rank's file is named by its checksum, so changed weights get a new one.
#pragma once

#include "checkpoint/manifest.hpp"
#include "engine/sharded_model.hpp"

namespace drawbar::checkpoint {

class FrozenFiles {
 public:
  // All ranks call. Writes the files that the folder lacks, by way of the checkpoint's `draft`, and returns all.
  std::vector<Manifest::File> store(const engine::ShardedModel& model, const std::filesystem::path& folder,
                                    const std::filesystem::path& draft);

 private:
  // This rank's file when it was last seen to be whole. It need not be read again while it stays as it was.
  std::pair<std::filesystem::path, std::filesystem::file_time_type> verified_;
};

// The size and the checksum of a file as a text for other ranks, and the files of such texts. Empty ones are skipped.
std::string describe_file(const std::filesystem::path& file, const std::string& checksum);
std::vector<Manifest::File> described_files(const std::vector<std::string>& texts);

}  // namespace drawbar::checkpoint
