#include "checkpoint/publisher.hpp"

#include "drawbar/error.hpp"
#include "drawbar/util/files.hpp"

namespace drawbar::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr size_t serial_digits = 6;

fs::path without_draft_suffix(const fs::path& folder) {
  return folder.extension() == draft_suffix ? fs::path(folder).replace_extension() : folder;
}

// An earlier release kept frozen weights one or two folders above the checkpoints that use them.
bool has_checkpoints_within(const fs::path& folder) {
  for (fs::recursive_directory_iterator entry(folder); entry != fs::end(entry); ++entry) {
    if (entry.depth() > 0) entry.disable_recursion_pending();
    if (entry->path().filename() != previous_name && fs::exists(entry->path() / file_name_of(0))) return true;
  }
  return false;
}

void remove_own_files(const fs::path& folder) {
  const bool keeps_frozen = has_checkpoints_within(folder);
  for (const fs::path& file : own_files_in(folder)) {
    if (!keeps_frozen || !file.filename().string().starts_with("frozen-")) fs::remove(file);
  }
}

void remove_checkpoint(const fs::path& folder) {
  const fs::path draft = with_suffix(without_draft_suffix(folder), draft_suffix);
  fs::rename(folder, draft);
  fs::remove_all(draft / previous_name);
  remove_own_files(draft);
  fs::is_empty(draft) ? void(fs::remove(draft)) : fs::rename(draft, folder);
}

// Removes the checkpoint that `folder` has replaced, and moves what the program had put beside it into `folder`.
void clear_replaced(const fs::path& folder) {
  const fs::path replaced = with_suffix(folder, replaced_suffix);
  if (!fs::exists(replaced)) return;
  if (!fs::exists(folder)) return fs::rename(replaced, folder);
  for (const RunFolder::Entry& entry : RunFolder(replaced).numbered()) {
    if (!manifest_if_whole(entry.folder).value_or(Manifest()).tag.empty()) remove_checkpoint(entry.folder);
  }
  fs::remove_all(replaced / previous_name);
  remove_own_files(replaced);
  for (const fs::path& file : deepspeed_files_in(replaced)) fs::remove(file);
  for (const fs::path& other : std::vector<fs::path>(fs::directory_iterator(replaced), {}))
    fs::rename(other, folder / other.filename());
  // Renaming a file onto another link to itself leaves both.
  for (const fs::path& file : own_files_in(replaced)) fs::remove(file);
  fs::remove(replaced);
}

}  // namespace

Publisher::Publisher(const fs::path& run, const SaveOptions& options)
    : path_(fs::absolute(run)),
      options_{.tag = options.tag,
               .keep = options.keep,
               .allows_other_runs = options.allows_other_runs,
               .becomes_latest = options.becomes_latest,
               .is_numbered = options.is_numbered} {}

bool Publisher::is_numbered() const {
  return options_.is_numbered || (!options_.tag.empty() && !can_name_folder(options_.tag));
}

std::string Publisher::name_for(int64_t steps) const {
  const std::string step = std::to_string(steps);
  if (!is_numbered()) return options_.tag.empty() ? "global_step" + step : options_.tag;
  const std::vector<RunFolder::Entry> earlier = RunFolder(path_).numbered();
  const std::string serial = std::to_string(earlier.empty() ? 1 : earlier[0].serial + 1);
  return std::string(serial_digits - std::min(serial_digits, serial.size()), '0') + serial + "-step-" + step;
}

// A tag's folder may be a link to another disk, where the checkpoint must then go.
fs::path Publisher::folder_for(const std::string& name) const {
  const fs::path folder = path_ / name;
  return fs::is_symlink(folder) ? fs::weakly_canonical(folder.parent_path() / fs::read_symlink(folder)) : folder;
}

fs::path Publisher::draft_for(const std::string& name) const { return with_suffix(folder_for(name), draft_suffix); }

// Throws if the folder belongs to another run, judging by its newest readable checkpoint.
void Publisher::refuse_other_run(const Manifest& saved) const {
  const RunFolder run(path_);
  std::vector<fs::path> folders;
  if (const std::optional<fs::path> latest = run.named_as_latest()) folders.push_back(*latest);
  for (const RunFolder::Entry& entry : run.numbered()) {
    if (!entry.is_draft) folders.push_back(entry.folder);
  }
  for (const fs::path& folder : folders) {
    const std::optional<Manifest> manifest = manifest_if_whole(folder);
    if (!manifest) continue;
    if (manifest->run == saved.run) return;
    throw InputError(path_.string() +
                     ": it holds the checkpoints of another run; load one of them first, or save to another folder");
  }
}

fs::path Publisher::begin(const std::string& name, const Manifest& manifest) const {
  if (is_one_checkpoint(path_))
    throw InputError(path_.string() + ": this is one checkpoint; save to the folder around it");
  if (!options_.allows_other_runs) refuse_other_run(manifest);
  const fs::path folder = folder_for(name);
  if (fs::exists(folder) && !fs::is_directory(folder))
    throw InputError(folder.string() + ": it is a file, so no checkpoint can get this name; choose another tag");
  clear_replaced(folder);
  fs::path draft = draft_for(name);
  if (!is_numbered() && fs::is_directory(draft)) remove_own_files(draft);
  if (std::error_code error; !fs::create_directories(draft, error) && (error || is_numbered()))
    throw Error(draft.string() +
                ": cannot make this folder: " + (error ? error.message() : "another run is saving here"));
  util::sync_folder(path_ / "..");
  return draft;
}

std::string Publisher::publish(const std::string& name, const Manifest& manifest) const {
  const fs::path folder = folder_for(name);
  const fs::path draft = draft_for(name);
  for (size_t rank = 0; rank < manifest.files.size(); ++rank) {
    if (!fs::exists(draft / file_name_of(rank))) refuse_unshared(draft / file_name_of(rank), 0);
  }
  write_manifest(draft, manifest);
  if (fs::exists(folder)) fs::rename(folder, with_suffix(folder, replaced_suffix));
  fs::rename(draft, folder);
  util::sync_folder(folder.parent_path());
  if (options_.becomes_latest) {
    util::NewFile latest(path_ / latest_name);
    latest.write(name);
    latest.publish();
  }
  std::string warning;
  try {
    fs::remove_all(folder / previous_name);
    clear_replaced(folder);
    prune(folder, manifest);
  } catch (const fs::filesystem_error& error) {
    warning = path_.string() + ": cannot remove an old checkpoint: " + error.what();
  }
  for (const fs::path& file : own_files_in(folder)) {
    if (file.extension() == note_suffix) fs::remove(file);
  }
  return warning;
}

// Removes drafts, numbered checkpoints whose tag has been used again, and all but the last `keep` of this run's that
// have no tag. Those beyond this step are from before the run went back, and stay until it has passed them.
void Publisher::prune(const fs::path& folder, const Manifest& saved) const {
  const RunFolder run(path_);
  std::vector<RunFolder::Entry> entries = is_numbered() ? run.numbered() : run.named_by_step();
  std::ranges::copy(is_numbered() ? run.named_by_step() : run.numbered(), std::back_inserter(entries));
  const std::string& tag = options_.tag;
  const std::optional<fs::path> latest = run.named_as_latest();
  int untagged = 0;
  for (const RunFolder::Entry& entry : entries) {
    if (fs::is_symlink(entry.folder)) continue;
    if (entry.is_draft) {
      remove_checkpoint(entry.folder);
      continue;
    }
    // No manifest is read needlessly, since a run may have thousands of checkpoints.
    if (options_.keep == 0 && (tag.empty() || entry.serial == 0)) continue;
    // An unreadable checkpoint is left for its owner to look at.
    const std::optional<Manifest> manifest = manifest_if_whole(entry.folder);
    if (!manifest) continue;
    const bool is_replaced = !tag.empty() && manifest->tag == tag;
    const bool counts = manifest->tag.empty() && manifest->run == saved.run && entry.step <= saved.steps;
    const bool is_surplus = options_.keep > 0 && counts && ++untagged > options_.keep;
    if ((is_replaced || is_surplus) && entry.folder != folder && entry.folder != latest)
      remove_checkpoint(entry.folder);
  }
}

void keep_previous(const fs::path& previous, const fs::path& draft) {
  const fs::path kept = draft / previous_name;
  if (!has_all_files(previous) || (fs::exists(kept) && fs::equivalent(previous, kept))) return;
  fs::remove_all(kept);
  fs::create_directory(kept);
  std::vector<fs::path> files;
  for (const auto& [file, expected] : files_of(previous, read_manifest(previous))) files.push_back(file);
  files.push_back(previous / manifest_name);
  for (const fs::path& file : files) {
    std::error_code error;
    fs::create_hard_link(file, kept / file.filename(), error);
    // A copy would take as long as a blocking save.
    if (error) return void(fs::remove_all(kept));
  }
}

void abandon(const fs::path& draft) {
  std::error_code ignored;
  if (!fs::is_directory(draft, ignored)) return;
  for (const fs::path& file : own_files_in(draft)) fs::remove(file, ignored);
  fs::remove(draft, ignored);
}

}  // namespace drawbar::checkpoint
