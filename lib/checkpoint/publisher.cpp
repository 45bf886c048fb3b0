#include "checkpoint/publisher.hpp"

#include "drawbar/error.hpp"
#include "drawbar/util/files.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr size_t serial_digits = 6;

fs::path without_draft_suffix(const fs::path& folder) {
  return folder.extension() == draft_suffix ? fs::path(folder).replace_extension() : folder;
}

// Removes the checkpoint's own files, and adds the frozen files that it used to `frozen_files`.
void remove_checkpoint(const fs::path& folder, std::set<std::string>& frozen_files) {
  for (const Manifest::File& file : manifest_if_whole(folder).value_or(Manifest()).frozen_files)
    frozen_files.insert(file.checksum);
  const fs::path draft = with_suffix(without_draft_suffix(folder), draft_suffix);
  fs::rename(folder, draft);
  for (const fs::path& file : own_files_in(draft)) fs::remove(file);
  fs::is_empty(draft) ? void(fs::remove(draft)) : fs::rename(draft, folder);
}

// Removes the checkpoint that `folder` has replaced, and moves what the program had put beside it into `folder`.
void clear_replaced(const fs::path& folder, std::set<std::string>& frozen_files) {
  const fs::path replaced = with_suffix(folder, replaced_suffix);
  if (!fs::exists(replaced)) return;
  if (!fs::exists(folder)) return fs::rename(replaced, folder);
  for (const RunFolder::Entry& entry : RunFolder(replaced).numbered()) {
    if (!manifest_if_whole(entry.folder).value_or(Manifest()).tag.empty())
      remove_checkpoint(entry.folder, frozen_files);
  }
  if (const std::optional<Manifest> manifest = manifest_if_whole(replaced)) {
    for (const Manifest::File& file : manifest->frozen_files) frozen_files.insert(file.checksum);
  }
  // Another checkpoint further down may use a file of frozen weights that lies here.
  for (const fs::path& file : own_files_in(replaced)) {
    if (!file.filename().string().starts_with("frozen-")) fs::remove(file);
  }
  for (const fs::path& other : std::vector<fs::path>(fs::directory_iterator(replaced), {}))
    fs::rename(other, folder / other.filename());
  fs::remove(replaced);
}

// Removes the files of frozen weights that no checkpoint uses. Every checkpoint that could find them counts, whatever
// its name, and an unreadable one keeps them all.
void remove_unless_used(const fs::path& folder, std::set<std::string> checksums) {
  if (checksums.empty()) return;
  for (fs::recursive_directory_iterator entry(folder); entry != fs::end(entry); ++entry) {
    if (entry.depth() > 0) entry.disable_recursion_pending();
    if (!entry->is_directory() || !RunFolder(*entry).is_one_checkpoint()) continue;
    const std::optional<Manifest> manifest = manifest_if_whole(*entry);
    if (!manifest) return;
    for (const Manifest::File& file : manifest->frozen_files) checksums.erase(file.checksum);
  }
  for (const std::string& checksum : checksums) fs::remove(folder / frozen_file_name(checksum));
}

}  // namespace

bool Publisher::is_numbered() const {
  return options_->is_numbered || (!options_->tag.empty() && !can_name_folder(options_->tag));
}

std::string Publisher::folder_name() const {
  const std::string step = std::to_string(manifest_->steps);
  if (!is_numbered()) return options_->tag.empty() ? "global_step" + step : options_->tag;
  const std::vector<RunFolder::Entry> earlier = RunFolder(path_).numbered();
  const std::string serial = std::to_string(earlier.empty() ? 1 : earlier[0].serial + 1);
  return std::string(serial_digits - std::min(serial_digits, serial.size()), '0') + serial + "-step-" + step;
}

// Throws if the folder belongs to another run, judging by its newest readable checkpoint.
void Publisher::refuse_other_run() const {
  const RunFolder run(path_);
  std::vector<fs::path> folders;
  if (const std::optional<fs::path> latest = run.named_as_latest()) folders.push_back(*latest);
  for (const RunFolder::Entry& entry : run.numbered()) {
    if (!entry.is_draft) folders.push_back(entry.folder);
  }
  for (const fs::path& folder : folders) {
    const std::optional<Manifest> manifest = manifest_if_whole(folder);
    if (!manifest) continue;
    if (manifest->run == manifest_->run) return;
    throw InputError(path_.string() +
                     ": it holds the checkpoints of another run; load one of them first, or save to another folder");
  }
}

fs::path Publisher::begin() const {
  if (RunFolder(path_).is_one_checkpoint())
    throw InputError(path_.string() + ": this is one checkpoint; save to the folder around it");
  if (!options_->allows_other_runs) refuse_other_run();
  fs::path folder = path_ / folder_name();
  // A tag's folder may be a link to another disk, where the checkpoint must then go.
  if (fs::is_symlink(folder)) folder = fs::weakly_canonical(folder.parent_path() / fs::read_symlink(folder));
  if (fs::exists(folder) && !fs::is_directory(folder))
    throw InputError(folder.string() + ": it is a file, so no checkpoint can get this name; choose another tag");
  Checksums unused;
  clear_replaced(folder, unused);
  fs::path draft = with_suffix(folder, draft_suffix);
  if (!is_numbered() && fs::is_directory(draft)) remove_checkpoint(draft, unused);
  if (std::error_code error; !fs::create_directories(draft, error) && (error || is_numbered()))
    throw Error(draft.string() +
                ": cannot make this folder: " + (error ? error.message() : "another run is saving here"));
  util::sync_folder(fs::absolute(path_) / "..");
  return draft;
}

fs::path Publisher::publish(const fs::path& draft) const {
  for (size_t rank = 0; rank < manifest_->files.size(); ++rank) {
    if (!fs::exists(draft / file_name_of(rank)))
      throw Error((draft / file_name_of(rank)).string() +
                  ": rank 0 cannot see it; save to a folder that all hosts share");
  }
  write_manifest(draft, *manifest_);
  const fs::path folder = without_draft_suffix(draft);
  if (fs::exists(folder)) fs::rename(folder, with_suffix(folder, replaced_suffix));
  fs::rename(draft, folder);
  util::sync_folder(folder.parent_path());
  const std::string name = is_numbered() ? folder.filename().string() : folder_name();
  if (options_->becomes_latest) {
    util::NewFile latest(path_ / latest_name);
    latest.write(name);
    latest.publish();
  }
  tidy_up([&] {
    Checksums frozen_files;
    clear_replaced(folder, frozen_files);
    prune(folder, frozen_files);
    remove_unless_used(folder.parent_path(), frozen_files);
  });
  return path_ / name;
}

void Publisher::abandon(const fs::path& draft) const {
  tidy_up([&] {
    Checksums unused;
    if (fs::exists(draft)) remove_checkpoint(draft, unused);
  });
}

// Removes drafts, numbered checkpoints whose tag has been used again, and all but the last `keep` of this run's that
// have no tag. Those beyond this step are from before the run went back, and stay until it has passed them.
void Publisher::prune(const fs::path& saved, Checksums& frozen_files) const {
  const RunFolder run(path_);
  std::vector<RunFolder::Entry> entries = is_numbered() ? run.numbered() : run.named_by_step();
  std::ranges::copy(is_numbered() ? run.named_by_step() : run.numbered(), std::back_inserter(entries));
  const std::string& tag = options_->tag;
  const std::optional<fs::path> latest = run.named_as_latest();
  int untagged = 0;
  for (const RunFolder::Entry& entry : entries) {
    if (fs::is_symlink(entry.folder)) continue;
    if (entry.is_draft) {
      remove_checkpoint(entry.folder, frozen_files);
      continue;
    }
    // No manifest is read needlessly, since a run may have thousands of checkpoints.
    if (options_->keep == 0 && (tag.empty() || entry.serial == 0)) continue;
    // An unreadable checkpoint is left for its owner to look at.
    const std::optional<Manifest> manifest = manifest_if_whole(entry.folder);
    if (!manifest) continue;
    const bool is_replaced = !tag.empty() && manifest->tag == tag;
    const bool counts = manifest->tag.empty() && manifest->run == manifest_->run && entry.step <= manifest_->steps;
    const bool is_surplus = options_->keep > 0 && counts && ++untagged > options_->keep;
    if ((is_replaced || is_surplus) && entry.folder != saved && entry.folder != latest)
      remove_checkpoint(entry.folder, frozen_files);
  }
}

// Runs clean-up work. A failure is only a warning, since no data is lost.
void Publisher::tidy_up(const std::function<void()>& work) const {
  try {
    work();
  } catch (const fs::filesystem_error& error) {
    util::warn(path_.string() + ": cannot remove an old checkpoint: " + error.what());
  }
}

}  // namespace drawbar::checkpoint
