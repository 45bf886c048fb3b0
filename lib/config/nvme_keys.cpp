#include "config/nvme_keys.hpp"

#include "config/reader.hpp"

namespace drawbar::config {

std::optional<NvmePath> read_nvme_path(Reader& reader, const std::string& what) {
  const std::string block = "zero_optimization.offload_" + what;
  if (reader.setting<std::string>(block + ".device") != "nvme") return std::nullopt;
  const auto folder = reader.setting<std::string>(block + ".nvme_path");
  if (folder.empty()) return std::nullopt;
  // The "aio" keys are only hints, so their values are clamped instead of refused, and other keys are ignored.
  reader.value("aio");
  return NvmePath{folder, reader.document().origin_of(block + ".nvme_path"),
                  std::clamp(reader.setting<int64_t>("aio.block_size"), int64_t{1} << 16, int64_t{1} << 26),
                  static_cast<int>(std::clamp<int64_t>(reader.setting<int64_t>("aio.queue_depth"), 1, 64))};
}

}  // namespace drawbar::config
