#include "checkpoint/checkpoint_folder.hpp"

#include <regex>

#include "drawbar/error.hpp"

namespace drawbar::checkpoint {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> files_named(const std::regex& pattern, const fs::path& folder) {
  std::vector<fs::path> files;
  std::error_code error;
  const fs::directory_iterator entries(folder, error);
  // A missing folder is no error, since a running job may have just removed it.
  if (error && error != std::errc::no_such_file_or_directory)
    throw InputError(folder.string() + ": cannot read it: " + error.message());
  for (const fs::directory_entry& entry : entries) {
    if (std::regex_match(entry.path().filename().string(), pattern) && entry.is_regular_file()) files.push_back(entry);
  }
  return files;
}

}  // namespace

std::vector<fs::path> own_files_in(const fs::path& folder) {
  static const std::regex own(
      R"((manifest\.json|(rank-\d+|frozen-[0-9a-f]{16})\.safetensors)(\.part)?|(rank|host)-\d+-[-0-9a-z]+\.note(\.part)?)");
  return files_named(own, folder);
}

std::vector<fs::path> deepspeed_files_in(const fs::path& folder) {
  static const std::regex theirs(
      R"(((bf16_)?zero_pp_rank_\d+_|expp_rank_\d+_|layer_\d+_expert_\d+_)?mp_rank_\d+_(model|optim)_states\.pt)");
  return files_named(theirs, folder);
}

bool is_of_deepspeed(const fs::path& folder) {
  if (!fs::is_directory(folder)) return false;
  const std::vector<fs::path> files = deepspeed_files_in(folder);
  if (!fs::exists(folder / file_name_of(0))) return !files.empty() || fs::exists(folder / "zero/optimizer_state.pt");
  return !files.empty() && fs::last_write_time(files[0]) > fs::last_write_time(folder / file_name_of(0));
}

// A program may keep a manifest.json of its own beside its checkpoints.
bool is_one_checkpoint(const fs::path& folder) {
  return fs::exists(folder / file_name_of(0)) || (fs::exists(folder / manifest_name) && manifest_if_whole(folder)) ||
         is_of_deepspeed(folder);
}

std::optional<Manifest> manifest_if_whole(const fs::path& folder) {
  try {
    return read_manifest(folder);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

bool has_all_files(const fs::path& folder) {
  const std::optional<Manifest> manifest = manifest_if_whole(folder);
  if (!manifest) return false;
  for (size_t rank = 0; rank < manifest->files.size(); ++rank) {
    if (!fs::exists(folder / file_name_of(rank))) return false;
  }
  return std::ranges::all_of(manifest->frozen_files,
                             [&](const Manifest::File& file) { return find_frozen_file(folder, file).has_value(); });
}

std::optional<int64_t> step_of(const fs::path& folder) {
  if (const std::optional<Manifest> manifest = manifest_if_whole(folder)) return manifest->steps;
  static const std::regex pattern(R"(global_step(\d{1,18}).*)");
  const std::string name = folder.filename();
  std::smatch parts;
  if (!std::regex_match(name, parts, pattern) || !is_of_deepspeed(folder)) return std::nullopt;
  return std::stoll(parts[1]);
}

void refuse_unshared(const fs::path& path, int rank) {
  throw InputError(path.string() + ": rank " + std::to_string(rank) +
                   " cannot see it; use a folder that all hosts share, or set \"checkpoint\": "
                   "{\"use_node_local_storage\": true}");
}

}  // namespace drawbar::checkpoint
