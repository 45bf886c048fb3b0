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

// DeepSpeed's converter writes this file in place of `latest`.
constexpr const char* universal_latest_name = "latest_universal";

void refuse_broken_link(const fs::path& path) {
  if (!fs::is_symlink(path) || fs::exists(path)) return;
  throw InputError(path.string() + ": it is a link to " + fs::read_symlink(path).string() +
                   ", which is not there; bring that back, or remove the link to take an earlier checkpoint");
}

// Returns the checkpoint that goes by this folder's name. A crash may have left it under the name that it has while it
// is being replaced, and an earlier release kept it one level down, in a numbered folder.
std::optional<fs::path> checkpoint_in(const fs::path& folder) {
  for (const fs::path& place : {folder, with_suffix(folder, replaced_suffix)}) {
    if (!fs::is_directory(place)) continue;
    if (is_one_checkpoint(place)) return place;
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

bool belongs_to_run(const fs::path& entry) {
  const std::string name = entry.filename();
  return name == latest_name || name == universal_latest_name || name.starts_with("zero_to_") ||
         name.ends_with(draft_suffix) || name.starts_with("frozen-") ||
         (fs::is_directory(entry) && checkpoint_in(entry));
}

// A broken link counts too, since it may be a checkpoint on a disk that is not mounted.
std::vector<fs::path> RunFolder::subfolders() const {
  std::vector<fs::path> found;
  if (!fs::exists(path_)) return found;
  if (!fs::is_directory(path_))
    throw InputError(path_.string() + ": it is no folder; name a folder for the checkpoints");
  for (const fs::directory_entry& entry : fs::directory_iterator(path_)) {
    if (entry.is_directory() || (entry.is_symlink() && !entry.exists())) found.push_back(entry);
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
  std::optional<fs::path> named;
  for (const fs::path& file : {path_ / latest_name, path_ / universal_latest_name}) {
    if (!fs::is_regular_file(file)) continue;
    const std::string name = boost::trim_copy(util::read_text(file, "latest tag", most_latest_bytes));
    if (std::regex_match(name, numbered_pattern())) return std::nullopt;
    if (!named || (!fs::exists(*named) && is_of_deepspeed(path_ / name))) named = path_ / name;
  }
  return named;
}

std::optional<fs::path> RunFolder::find(std::optional<int64_t> step, const std::string& tag) const {
  refuse_broken_link(path_);
  if (!step && tag.empty()) {
    if (is_one_checkpoint(path_)) return path_;
    refuse_broken_link(path_ / latest_name);
    if (std::optional<fs::path> previous = find_in_place_of_unfinished()) return previous;
  }
  std::optional<fs::path> named = find_named(step, tag);
  // A save into a numbered folder would have written its own name into `latest`.
  if (named && !is_in_numbered_folder(*named)) return named;
  const std::optional<fs::path> numbered = find_numbered(step, tag);
  if (named && numbered) return newer_of(*named, *numbered);
  if (named || numbered) return named ? named : numbered;
  if (std::optional<fs::path> unnamed = tag.empty() ? find_unnamed(step) : std::nullopt) return unnamed;
  if (!step && tag.empty()) {
    if (const std::vector<fs::path> tagged = list(); !tagged.empty())
      util::warn(path_.string() + ": no file `latest` names one of its checkpoints; give a tag, such as " +
                 util::quote(tagged.back().filename().string()));
    return std::nullopt;
  }
  refuse_missing((step ? " of step " + std::to_string(*step) : "") +
                 (tag.empty() ? "" : " tagged " + util::quote(tag)));
}

std::optional<fs::path> RunFolder::find_named(std::optional<int64_t> step, const std::string& tag) const {
  const std::optional<fs::path> tagged = can_name_folder(tag) ? std::optional(path_ / tag) : std::nullopt;
  const std::optional<fs::path> folder = tag.empty() ? named_as_latest() : tagged;
  if (!folder) return std::nullopt;
  if (!step) refuse_broken_link(*folder);
  const bool is_itself = fs::is_directory(*folder) && fs::equivalent(*folder, path_);
  if (std::optional<fs::path> found = is_itself ? std::nullopt : checkpoint_in(*folder))
    return !step || step_of(*found) == step ? found : std::nullopt;
  if (step || !tag.empty()) return std::nullopt;
  throw InputError((path_ / latest_name).string() +
                   ": it names no subfolder with a whole checkpoint; write the tag of one into it");
}

std::optional<fs::path> RunFolder::find_numbered(std::optional<int64_t> step, const std::string& tag) const {
  bool is_last_saved = true;
  for (const Entry& entry : numbered()) {
    if (entry.is_draft) continue;
    if (tag.empty() && step.value_or(entry.step) == entry.step) refuse_broken_link(entry.folder);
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
    const bool is_untagged = manifest ? manifest->tag.empty() : step_of(folder).has_value();
    if (step ? step_of(folder) == step : is_untagged) newest = folder;
  }
  return newest;
}

// Returns the newest of the checkpoints that unfinished decoupled saves have kept.
std::optional<fs::path> RunFolder::find_previous() const {
  std::optional<fs::path> newest;
  for (const fs::path& folder : subfolders()) {
    const fs::path previous = folder / previous_name;
    if (std::error_code unreadable; !fs::exists(previous, unreadable) || !has_all_files(previous)) continue;
    if (!newest || step_of(previous) > step_of(*newest)) newest = previous;
  }
  return newest;
}

// A program may delete its older checkpoint as soon as a decoupled save returns, and then be killed.
std::optional<fs::path> RunFolder::find_in_place_of_unfinished() const {
  std::optional<fs::path> previous = find_previous();
  if (!previous || find_numbered(std::nullopt, "")) return std::nullopt;
  const std::optional<fs::path> named = named_as_latest();
  const std::optional<fs::path> latest = named ? checkpoint_in(*named) : find_unnamed(std::nullopt);
  if (latest && (is_of_deepspeed(*latest) || has_all_files(*latest))) return std::nullopt;
  const std::string fault = path_.string() + ": its last save has not ended";
  const auto is_own = [](const fs::directory_entry& entry) { return belongs_to_run(entry); };
  // The program's own files in a new folder, such as Trainer's count of steps, would not fit an earlier checkpoint.
  if (!named && !std::ranges::all_of(fs::directory_iterator(path_), is_own)) {
    throw InputError(fault +
                     ", and the other files there may be of that step; resume from an earlier folder, or load " +
                     previous->string());
  }
  util::warn(fault + ", so the checkpoint before it is taken");
  return previous;
}

void RunFolder::refuse_missing(const std::string& what) const {
  std::vector<std::string> others;
  for (const fs::path& folder : list()) {
    if (const std::optional<Manifest> manifest = manifest_if_whole(folder)) {
      others.push_back("step " + std::to_string(manifest->steps) +
                       (manifest->tag.empty() ? "" : " " + util::quote(manifest->tag)));
    } else if (is_of_deepspeed(folder)) {
      others.push_back(util::quote(folder.filename().string()));
    }
  }
  std::ranges::reverse(others);
  throw InputError(path_.string() + ": there is no checkpoint" + what + "; it has " + util::listed(others));
}

std::vector<fs::path> RunFolder::list() const {
  if (is_one_checkpoint(path_)) return {path_};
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
    if (found && (*found == folder || manifest.tag == folder.filename()))
      named.emplace_back(step_of(*found).value_or(0), *found);
  }
  std::ranges::sort(named);
  for (const auto& [step, folder] : named) folders.push_back(folder);
  return folders;
}

}  // namespace drawbar::checkpoint
