// The keys of offload to NVMe.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace drawbar::config {

class Reader;

// The memory that offloaded values pass through. A buffer grows to hold a slice that is larger.
constexpr size_t nvme_buffer_count = 4;
constexpr int64_t nvme_buffer_bytes = int64_t{8} << 20;

struct NvmePath {
  std::filesystem::path folder;
  std::string origin;
  int64_t block_size;  // the bytes in one I/O request
  int queue_depth;     // the requests in flight at once
};

// Returns the NVMe settings of "offload_optimizer" or "offload_param", as `what` is "optimizer" or "param". It returns
// nothing unless that block offloads to a path.
std::optional<NvmePath> read_nvme_path(Reader& reader, const std::string& what);

}  // namespace drawbar::config
