#include "checkpoint/run_folder.hpp"

#include <algorithm>
#include <boost/algorithm/string/trim.hpp>
#include <regex>
#include <set>

#include "drawbar/error.hpp"
#include "drawbar/util/files.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::checkpoint {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> own_files_in(const fs::path& folder) {
  static const std::regex own(R"((manifest\.json|(rank-\d+|frozen-[0-9a-f]{16})\.safetensors)(\.part)?)");
  std::vector<fs::path> files;
  std::error_code error;
  const fs::directory_iterator entries(folder, error);
  // A running job may have just removed it.
  if (error && error != std::errc::no_such_file_or_directory)
    throw InputError(folder.string() + ": cannot read it: " + error.message());
  for (const fs::directory_entry& entry : entries) {
    if (entry.is_regular_file() && std::regex_match(entry.path().filename().string(), own)) files.push_back(entry);
  }
  return files;
}

// Whatever else is in the folder stays there.
void remove_checkpoint(const fs::path& folder) {
  const fs::path draft = fs::path(folder).replace_extension(util::NewFile::suffix);
  fs::rename(folder, draft);
  for (const fs::path& file : own_files_in(draft)) fs::remove(file);
  fs::is_empty(draft) ? void(fs::remove(draft)) : fs::rename(draft, folder);
}

std::optional<Manifest> manifest_if_whole(const fs::path& folder) {
  try {
    return read_manifest(folder);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

// Any checkpoint that could find the files counts, whatever its name, and one that cannot be read keeps them all.
void remove_unless_used(const fs::path& folder, std::set<std::string> checksums) {
  for (fs::recursive_directory_iterator entry(folder); entry != fs::end(entry); ++entry) {
    if (entry.depth() > 0) entry.disable_recursion_pending();
    if (!entry->is_directory() || !RunFolder(*entry).is_one_checkpoint()) continue;
    const std::optional<Manifest> manifest = manifest_if_whole(*entry);
    if (!manifest) return;
    for (const Manifest::File& file : manifest->frozen_files) checksums.erase(file.checksum);
  }
  for (const std::string& checksum : checksums) fs::remove(folder / frozen_file_name(checksum));
}

void refuse_checkpoint_of_deepspeed(const fs::path& folder) {
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (!entry.path().string().ends_with("_model_states.pt")) continue;
    throw InputError(
        folder.string() +
        ": DeepSpeed wrote this checkpoint, and Drawbar cannot resume it; with DeepSpeed itself, run the "
        "zero_to_fp32.py that lies beside it, and load the result into the model before making the engine");
  }
}

}  // namespace

std::optional<fs::path> RunFolder::subfolder_for(const std::string& tag) const {
  if (!fs::is_directory(path_) || !entries().empty()) return std::nullopt;
  refuse_checkpoint_of_deepspeed(path_);
  if (!tag.empty()) return fs::is_directory(path_ / tag) ? std::optional(path_ / tag) : std::nullopt;
  const fs::path latest = path_ / "latest";
  if (!fs::is_regular_file(latest)) return std::nullopt;
  fs::path named = path_ / boost::trim_copy(util::read_text(latest, "latest tag", 4096));
  if (fs::is_directory(named) && !fs::equivalent(named, path_)) return named;
  throw InputError(latest.string() + ": it names no subfolder; write the tag of a checkpoint into it");
}

std::vector<RunFolder::Entry> RunFolder::entries() const {
  static const std::regex pattern(R"((\d{6,15})-step-(\d{1,18})(\.part)?)");
  std::vector<Entry> found;
  if (!fs::exists(path_)) return found;
  if (!fs::is_directory(path_))
    throw InputError(path_.string() + ": it is no folder; name a folder for the checkpoints");
  for (const fs::directory_entry& entry : fs::directory_iterator(path_)) {
    const std::string name = entry.path().filename();
    std::smatch parts;
    if (entry.is_directory() && std::regex_match(name, parts, pattern))
      found.push_back({entry, std::stoll(parts[1]), std::stoll(parts[2]), parts[3].matched});
  }
  std::ranges::sort(found, std::greater(), &Entry::serial);
  return found;
}

// A program may keep a manifest.json of its own beside its checkpoints.
bool RunFolder::is_one_checkpoint() const {
  return fs::exists(path_ / file_name_of(0)) || (fs::exists(path_ / manifest_name) && manifest_if_whole(path_));
}

std::optional<fs::path> RunFolder::find(std::optional<int64_t> step, const std::string& tag) const {
  if (!step && tag.empty() && is_one_checkpoint()) return path_;
  if (const std::optional<fs::path> subfolder = subfolder_for(tag)) {
    if (const RunFolder inner(*subfolder); !inner.list().empty()) return inner.find(step, "");
    refuse_checkpoint_of_deepspeed(*subfolder);
    throw InputError(subfolder->string() + ": it holds no whole checkpoint; load another tag");
  }
  std::vector<std::string> others;
  for (const Entry& entry : entries()) {
    if (entry.is_draft) continue;
    if (own_files_in(entry.folder).empty()) {
      // Pruning leaves such a folder too, if it holds other files, but never as the latest.
      if (others.empty() && fs::exists(entry.folder))
        util::warn(entry.folder.string() + ": this checkpoint has lost its files, so it is passed over");
      continue;
    }
    const std::string own_tag = tag.empty() ? "" : manifest_if_whole(entry.folder).value_or(Manifest()).tag;
    if (step.value_or(entry.step) == entry.step && own_tag == tag) return entry.folder;
    others.push_back("step " + std::to_string(entry.step) + (own_tag.empty() ? "" : " " + util::quote(own_tag)));
  }
  if (!step && tag.empty()) return std::nullopt;
  throw InputError(path_.string() + ": there is no checkpoint" + (step ? " of step " + std::to_string(*step) : "") +
                   (tag.empty() ? "" : " tagged " + util::quote(tag)) + "; it has " + util::listed(others));
}

std::vector<fs::path> RunFolder::list() const {
  if (is_one_checkpoint()) return {path_};
  std::vector<fs::path> folders;
  for (const Entry& entry : entries()) {
    if (!entry.is_draft && !own_files_in(entry.folder).empty()) folders.push_back(entry.folder);
  }
  std::ranges::reverse(folders);
  return folders;
}

fs::path RunFolder::begin(const std::string& run, int64_t step) const {
  if (is_one_checkpoint()) throw InputError(path_.string() + ": this is one checkpoint; save to the folder around it");
  const std::vector<Entry> earlier = entries();
  for (const Entry& entry : earlier) {
    const std::optional<Manifest> manifest = entry.is_draft ? std::nullopt : manifest_if_whole(entry.folder);
    if (!manifest) continue;
    if (run.empty() || manifest->run == run) break;
    throw InputError(path_.string() +
                     ": it holds the checkpoints of another run; load one of them first, or save to another folder");
  }
  std::string serial = std::to_string(earlier.empty() ? 1 : earlier[0].serial + 1);
  serial.insert(0, 6 - std::min<size_t>(6, serial.size()), '0');
  fs::path draft = path_ / (serial + "-step-" + std::to_string(step) + util::NewFile::suffix);
  if (std::error_code error; !fs::create_directories(draft, error))
    throw Error(draft.string() +
                ": cannot make this folder: " + (error ? error.message() : "another run is saving here"));
  util::sync_folder(fs::absolute(path_) / "..");
  return draft;
}

fs::path RunFolder::publish(const fs::path& draft, const Manifest& manifest) {
  for (size_t rank = 0; rank < manifest.files.size(); ++rank) {
    if (!fs::exists(draft / file_name_of(rank)))
      throw Error((draft / file_name_of(rank)).string() +
                  ": rank 0 cannot see it; save to a folder that all hosts share");
  }
  write_manifest(draft, manifest);
  fs::path folder = fs::path(draft).replace_extension();
  fs::rename(draft, folder);
  util::sync_folder(folder.parent_path());
  return folder;
}

void RunFolder::prune(int keep, int64_t step, bool has_new_tag, const fs::path& frozen_folder) const {
  std::set<std::string> tags;
  std::set<std::string> frozen_files;
  int untagged = 0;
  for (const Entry& entry : entries()) {
    // Then only drafts can go, and no manifest need be read.
    if (keep == 0 && !has_new_tag && !entry.is_draft) continue;
    if (fs::is_symlink(entry.folder)) continue;
    if (!entry.is_draft && !own_files_in(entry.folder).empty()) {
      // One that cannot be read is left for its owner to look at.
      const std::optional<Manifest> manifest = manifest_if_whole(entry.folder);
      if (!manifest || (manifest->tag.empty() ? keep == 0 || entry.step > step || ++untagged <= keep
                                              : tags.insert(manifest->tag).second))
        continue;
      for (const Manifest::File& file : manifest->frozen_files) frozen_files.insert(file.checksum);
    }
    remove_checkpoint(entry.folder);
  }
  if (!frozen_files.empty()) remove_unless_used(frozen_folder, frozen_files);
}

}  // namespace drawbar::checkpoint
