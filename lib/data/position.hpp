// How far training has come in a dataset.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace drawbar::data {

// The samples that one rise in difficulty admitted.
struct Cluster {
  std::vector<int64_t> limits;  // for each metric, how many of its easiest samples were admitted from then on
  int64_t first_batch = 0;
  int64_t drawn = 0;
};

// The settings that decide the order of the samples, by name.
using OrderSettings = std::map<std::string, std::string>;

// How far a dataset has been used. It is the same on all ranks.
struct Position {
  int64_t micro_batches = 0;         // the micro-batches handed out so far
  std::vector<Cluster> clusters{};   // as of the last global batch that was fully handed out
  OrderSettings order{};             // the settings of the dataset's latest loader
  bool shuffles_like_torch = false;  // fixed when the run starts, so that a resumed run keeps its order

  // The first two members as they were when the last step ended, or when the position was last set.
  int64_t settled_micro_batches = 0;
  std::vector<Cluster> settled_clusters{};

  void settle() {
    settled_micro_batches = micro_batches;
    settled_clusters = clusters;
  }
};

// A position as a checkpoint stores it: in samples, since a resumed run may have another micro-batch size.
struct SavedPosition {
  std::string name;
  size_t samples = 0;
  int64_t samples_used = 0;
  std::vector<Cluster> clusters;
  OrderSettings order;  // empty in checkpoints of the first release
  bool shuffles_like_torch = false;
};

// Returns how many places an epoch has in the stream of samples. Where that is more than there are samples, the epoch's
// first ones fill its last step, as torch's DistributedSampler pads, so that all epochs have equally many steps.
inline int64_t epoch_length(size_t samples, int64_t global_batch, bool drops_last, bool shuffles_like_torch) {
  const auto count = static_cast<int64_t>(samples);
  if (drops_last) return count - (count % global_batch);
  return shuffles_like_torch ? (count + global_batch - 1) / global_batch * global_batch : count;
}

// Returns the same place for another global batch, which may give the epochs another length.
inline int64_t samples_used_with(int64_t batch, const SavedPosition& saved, int64_t saved_batch) {
  const auto drop_last = saved.order.find("dataloader_drop_last");
  const bool drops_last = drop_last != saved.order.end() && drop_last->second == "true";
  const int64_t before = epoch_length(saved.samples, saved_batch, drops_last, saved.shuffles_like_torch);
  const int64_t now = epoch_length(saved.samples, batch, drops_last, saved.shuffles_like_torch);
  if (before <= 0) return 0;
  const int64_t used = (saved.samples_used / before * now) + std::min(saved.samples_used % before, now);
  return used - (used % batch);
}

}  // namespace drawbar::data
