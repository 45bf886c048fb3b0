// Stores a run's frozen weights once: each checkpoint has a hard link to the same file. A rank's file is named by its
// checksum, so changed weights get a new one.
#pragma once

#include "checkpoint/manifest.hpp"
#include "engine/sharded_model.hpp"

namespace drawbar::checkpoint {

class FrozenFiles {
 public:
  // Puts this rank's file into the draft, from one of the `earlier` checkpoints if it can. Returns its description, or
  // "" if this rank has none.
  std::string store(const engine::ShardedModel& model, const std::filesystem::path& draft,
                    const std::vector<std::filesystem::path>& earlier);

  // Links the file with that checksum into the draft, if one of the earlier checkpoints has it whole.
  bool link(const std::string& checksum, const std::filesystem::path& draft,
            const std::vector<std::filesystem::path>& earlier);

 private:
  // Each file's modification time when it was last verified. It need not be read again while that stays the same.
  std::map<std::string, std::filesystem::file_time_type> verified_;
};

// Returns the checksum of the file that this rank would store, or "" if it would store none.
std::string checksum_of_frozen(const engine::ShardedModel& model);

// `describe_file` encodes a file's size and checksum as text to send to other ranks. `described_files` decodes such
// texts, and skips empty ones.
std::string describe_file(const std::filesystem::path& file, const std::string& checksum);
std::vector<Manifest::File> described_files(const std::vector<std::string>& texts);

}  // namespace drawbar::checkpoint
