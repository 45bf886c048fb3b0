// Checkpoints on hosts that share no folder. Each host gets all the files, so that any one of them is enough to resume.
// Ranks count as one host if they see the same folder. All ranks call these functions.
#pragma once

#include "checkpoint/publisher.hpp"
#include "drawbar/process_group.hpp"

namespace drawbar::checkpoint {

struct Draft {
  std::filesystem::path folder;
  bool is_own = false;  // this rank has made it, and publishes it
  int hosts = 0;        // how many drafts the ranks have made
};

// Makes a draft on each host, except for the ranks that do not `need` one. If that fails, `draft` says what to abandon.
void begin_on_hosts(const ProcessGroup& world, const Publisher& publisher, const std::string& name,
                    const Manifest& manifest, bool needs, Draft& draft);

// Gives each draft the files that it lacks, from the first rank that has one at that path.
void copy_between_hosts(const ProcessGroup& world, const std::vector<StoredFile>& files, const Draft& draft);

// Copies the newest checkpoint that any host would load to the hosts that would load another, or none.
void spread_checkpoint(const ProcessGroup& world, const std::filesystem::path& folder, const LoadOptions& options);

}  // namespace drawbar::checkpoint
