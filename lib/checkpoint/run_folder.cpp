#include "checkpoint/run_folder.hpp"

#include <unistd.h>

#include <algorithm>
#include <boost/algorithm/string/trim.hpp>
#include <regex>

#include "drawbar/error.hpp"
#include "drawbar/util/files.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr size_t most_latest_bytes = 4096;
constexpr size_t longest_folder_name = 200;

const std::regex& numbered_pattern() {
  static const std::regex pattern(R"((\d{6,15})-step-(\d{1,18})(\.part)?)");
  return pattern;
}

void refuse_checkpoint_of_deepspeed(const fs::path& folder) {
  if (!fs::is_directory(folder)) return;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (!entry.path().string().ends_with("_model_states.pt")) continue;
    throw InputError(
        folder.string() +
        ": DeepSpeed wrote this checkpoint, and Drawbar cannot resume it; with DeepSpeed itself, run the "
        "zero_to_fp32.py that lies beside it, and load the result into the model before making the engine");
  }
}

// Returns the checkpoint that goes by this folder's name. A crash may have left it under the name that it has while it
// is being replaced, and an earlier release kept it one level down, in a numbered folder.
std::optional<fs::path> checkpoint_in(const fs::path& folder) {
  for (const fs::path& place : {folder, with_suffix(folder, replaced_suffix)}) {
    if (!fs::is_directory(place)) continue;
    if (RunFolder(place).is_one_checkpoint()) return place;
    for (const RunFolder::Entry& entry : RunFolder(place).numbered()) {
      if (!entry.is_draft && !own_files_in(entry.folder).empty()) return entry.folder;
    }
  }
  return std::nullopt;
}

// An earlier release could save in two layouts, neither of which knew of the other. A copy changes the files' times, so
// those decide only where the steps cannot.
fs::path newer_of(const fs::path& first, const fs::path& second) {
  const Manifest one = read_manifest(first);
  const Manifest other = read_manifest(second);
  if (one.run == other.run && one.steps != other.steps) return one.steps > other.steps ? first : second;
  return fs::last_write_time(first / manifest_name) >= fs::last_write_time(second / manifest_name) ? first : second;
}

bool is_in_numbered_folder(const fs::path& checkpoint) {
  return std::regex_match(checkpoint.filename().string(), numbered_pattern());
}

}  // namespace

fs::path with_suffix(fs::path path, std::string_view suffix) { return path += suffix; }

std::vector<fs::path> own_files_in(const fs::path& folder) {
  static const std::regex own(R"((manifest\.json|(rank-\d+|frozen-[0-9a-f]{16})\.safetensors)(\.part)?)");
  std::vector<fs::path> files;
  std::error_code error;
  const fs::directory_iterator entries(folder, error);
  // A missing folder is no error, since a running job may have just removed it.
  if (error && error != std::errc::no_such_file_or_directory)
    throw InputError(folder.string() + ": cannot read it: " + error.message());
  for (const fs::directory_entry& entry : entries) {
    if (entry.is_regular_file() && std::regex_match(entry.path().filename().string(), own)) files.push_back(entry);
  }
  return files;
}

std::optional<Manifest> manifest_if_whole(const fs::path& folder) {
  try {
    return read_manifest(folder);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

bool can_name_folder(const std::string& tag) {
  const auto is_plain = [](const std::string& name) {
    return !name.empty() && name != "." && name != ".." && name != "/" && name != latest_name &&
           name != "zero_to_fp32.py" && name != manifest_name && !name.ends_with(draft_suffix) &&
           !std::regex_match(name, numbered_pattern());
  };
  const auto is_control = [](unsigned char letter) { return letter < ' '; };
  return !tag.empty() && tag.size() <= longest_folder_name && boost::trim_copy(tag) == tag &&
         std::ranges::none_of(tag, is_control) && std::ranges::all_of(fs::path(tag), is_plain);
}

// A program may keep a manifest.json of its own beside its checkpoints.
bool RunFolder::is_one_checkpoint() const {
  return fs::exists(path_ / file_name_of(0)) || (fs::exists(path_ / manifest_name) && manifest_if_whole(path_));
}

std::vector<fs::path> RunFolder::subfolders() const {
  std::vector<fs::path> found;
  if (!fs::exists(path_)) return found;
  if (!fs::is_directory(path_))
    throw InputError(path_.string() + ": it is no folder; name a folder for the checkpoints");
  for (const fs::directory_entry& entry : fs::directory_iterator(path_)) {
    if (entry.is_directory()) found.push_back(entry);
  }
  return found;
}

std::vector<RunFolder::Entry> RunFolder::numbered() const {
  std::vector<Entry> found;
  for (const fs::path& folder : subfolders()) {
    const std::string name = folder.filename();
    if (std::smatch parts; std::regex_match(name, parts, numbered_pattern()))
      found.push_back({folder, std::stoll(parts[1]), std::stoll(parts[2]), parts[3].matched});
  }
  std::ranges::sort(found, std::greater(), &Entry::serial);
  return found;
}

std::vector<RunFolder::Entry> RunFolder::named_by_step() const {
  static const std::regex pattern(R"(global_step(\d{1,18})(\.part)?)");
  std::vector<Entry> found;
  for (const fs::path& folder : subfolders()) {
    const std::string name = folder.filename();
    if (std::smatch parts; std::regex_match(name, parts, pattern))
      found.push_back({folder, 0, std::stoll(parts[1]), parts[2].matched});
  }
  std::ranges::sort(found, std::greater(), &Entry::step);
  return found;
}

std::optional<fs::path> RunFolder::named_as_latest() const {
  const fs::path file = path_ / latest_name;
  if (!fs::is_regular_file(file)) return std::nullopt;
  const std::string name = boost::trim_copy(util::read_text(file, "latest tag", most_latest_bytes));
  if (std::regex_match(name, numbered_pattern())) return std::nullopt;
  return path_ / name;
}

std::optional<fs::path> RunFolder::find(std::optional<int64_t> step, const std::string& tag) const {
  if (!step && tag.empty() && is_one_checkpoint()) return path_;
  std::optional<fs::path> named = find_named(step, tag);
  // A save into a numbered folder would have written its own name into `latest`.
  if (named && !is_in_numbered_folder(*named)) return named;
  const std::optional<fs::path> numbered = find_numbered(step, tag);
  if (named && numbered) return newer_of(*named, *numbered);
  if (named || numbered) return named ? named : numbered;
  if (std::optional<fs::path> unnamed = tag.empty() ? find_unnamed(step) : std::nullopt) return unnamed;
  refuse_checkpoint_of_deepspeed(path_);
  if (!step && tag.empty()) return std::nullopt;
  refuse_missing((step ? " of step " + std::to_string(*step) : "") +
                 (tag.empty() ? "" : " tagged " + util::quote(tag)));
}

std::optional<fs::path> RunFolder::find_named(std::optional<int64_t> step, const std::string& tag) const {
  const std::optional<fs::path> tagged = can_name_folder(tag) ? std::optional(path_ / tag) : std::nullopt;
  const std::optional<fs::path> folder = tag.empty() ? named_as_latest() : tagged;
  if (!folder) return std::nullopt;
  const bool is_itself = fs::is_directory(*folder) && fs::equivalent(*folder, path_);
  if (std::optional<fs::path> found = is_itself ? std::nullopt : checkpoint_in(*folder))
    return !step || manifest_if_whole(*found).value_or(Manifest()).steps == *step ? found : std::nullopt;
  refuse_checkpoint_of_deepspeed(*folder);
  if (step || !tag.empty()) return std::nullopt;
  throw InputError((path_ / latest_name).string() +
                   ": it names no subfolder with a whole checkpoint; write the tag of one into it");
}

std::optional<fs::path> RunFolder::find_numbered(std::optional<int64_t> step, const std::string& tag) const {
  bool is_last_saved = true;
  for (const Entry& entry : numbered()) {
    if (entry.is_draft) continue;
    if (own_files_in(entry.folder).empty()) {
      // Pruning leaves such a folder too, if it holds other files, but never as the last saved.
      if (is_last_saved && fs::exists(entry.folder))
        util::warn(entry.folder.string() + ": this checkpoint has lost its files, so it is passed over");
      continue;
    }
    is_last_saved = false;
    if (step.value_or(entry.step) != entry.step) continue;
    if (tag.empty() || manifest_if_whole(entry.folder).value_or(Manifest()).tag == tag) return entry.folder;
  }
  return std::nullopt;
}

// Without a step, only an untagged checkpoint counts: a crash may have come before `latest` was first written.
std::optional<fs::path> RunFolder::find_unnamed(std::optional<int64_t> step) const {
  std::optional<fs::path> newest;
  for (const fs::path& folder : list()) {
    const std::optional<Manifest> manifest = manifest_if_whole(folder);
    if (manifest && (step ? manifest->steps == *step : manifest->tag.empty())) newest = folder;
  }
  return newest;
}

void RunFolder::refuse_missing(const std::string& what) const {
  std::vector<std::string> others;
  for (const fs::path& folder : list()) {
    if (const std::optional<Manifest> manifest = manifest_if_whole(folder))
      others.push_back("step " + std::to_string(manifest->steps) +
                       (manifest->tag.empty() ? "" : " " + util::quote(manifest->tag)));
  }
  std::ranges::reverse(others);
  throw InputError(path_.string() + ": there is no checkpoint" + what + "; it has " + util::listed(others));
}

std::vector<fs::path> RunFolder::list() const {
  if (is_one_checkpoint()) return {path_};
  std::vector<fs::path> folders;
  for (const Entry& entry : numbered()) {
    if (!entry.is_draft && !own_files_in(entry.folder).empty()) folders.push_back(entry.folder);
  }
  std::ranges::reverse(folders);
  std::vector<std::pair<int64_t, fs::path>> named;
  for (const fs::path& folder : subfolders()) {
    // A run's folder may hold anything, also folders that this user cannot read.
    const bool is_readable = ::access(folder.c_str(), R_OK | X_OK) == 0;
    if (!is_readable || !can_name_folder(folder.filename())) continue;
    const std::optional<fs::path> found = checkpoint_in(folder);
    const Manifest manifest = found ? manifest_if_whole(*found).value_or(Manifest()) : Manifest();
    // A numbered folder further down is another run's, unless it has this folder's name as its tag.
    if (found && (*found == folder || manifest.tag == folder.filename())) named.emplace_back(manifest.steps, *found);
  }
  std::ranges::sort(named);
  for (const auto& [step, folder] : named) folders.push_back(folder);
  return folders;
}

}  // namespace drawbar::checkpoint
