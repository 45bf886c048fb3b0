// How far training has come in a dataset.
#pragma once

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

}  // namespace drawbar::data
