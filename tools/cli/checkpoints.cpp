#include <iomanip>
#include <iostream>

#include "cli/commands.hpp"
#include "drawbar/checkpoint_reader.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::cli {

int checkpoints(const std::filesystem::path& run) {
  const std::vector<std::filesystem::path> folders = list_checkpoints(run);
  if (folders.empty()) throw InputError(run.string() + ": it holds no checkpoint; give the --out of a run");
  std::cout << "      step        MiB  folder\n" << std::fixed << std::setprecision(1);
  for (const std::filesystem::path& folder : folders) {
    // A checkpoint that is damaged, or that the run removes meanwhile, must not hide the others.
    try {
      const CheckpointInfo saved = read_checkpoint_info(folder);
      std::cout << std::setw(10) << saved.step << std::setw(11) << static_cast<double>(saved.bytes) / (1 << 20) << "  "
                << folder.string() << (saved.tag.empty() ? "" : "  " + util::quote(saved.tag)) << '\n';
    } catch (const InputError& fault) {
      util::warn(fault.what());
    }
  }
  return 0;
}

}  // namespace drawbar::cli
