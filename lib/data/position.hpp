// How far training has come in a dataset.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace drawbar::data {

// The samples that one rise in difficulty admitted.
struct Cluster {
  std::vector<int64_t> limits;  // by metric: how many of its easiest samples were admitted from then on
  int64_t first_batch = 0;
  int64_t drawn = 0;
};

// The settings that decide the order of the samples, by name.
using OrderSettings = std::map<std::string, std::string>;

// How far a dataset has been used. It is the same on all ranks.
struct Position {
  int64_t micro_batches = 0;         // handed out
  std::vector<Cluster> clusters{};   // as of the last global batch that was handed out whole
  OrderSettings order{};             // of its latest loader
  bool shuffles_like_torch = false;  // chosen at the start and then kept, so that a resumed run goes on in its order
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
