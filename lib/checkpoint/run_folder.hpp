// Finds the checkpoints in a run's folder. docs/formats.md describes the layout, and those that earlier releases wrote.
#pragma once

#include "checkpoint/checkpoint_folder.hpp"

namespace drawbar::checkpoint {

// A checkpoint is written into a folder with the first suffix. While it replaces another, that one has the second.
constexpr std::string_view draft_suffix = ".part";
constexpr std::string_view replaced_suffix = ".replaced.part";
constexpr const char* latest_name = "latest";

std::filesystem::path with_suffix(std::filesystem::path path, std::string_view suffix);

// False for a tag such as "latest" or "../best", whose checkpoint therefore gets a numbered folder.
bool can_name_folder(const std::string& tag);

// True for a checkpoint, a draft, `latest` and the like, and false for what the program has put into a run's folder.
bool belongs_to_run(const std::filesystem::path& entry);

class RunFolder {
 public:
  // A subfolder such as global_step200, or 000003-step-200 if it is numbered.
  struct Entry {
    std::filesystem::path folder;
    int64_t serial;  // counts the saves; 0 if the folder is not numbered
    int64_t step;
    bool is_draft;
  };

  explicit RunFolder(std::filesystem::path path) : path_(std::move(path)) {}

  // Returns the newest checkpoint of that step and tag, where they are given, and nothing if the folder has none at
  // all. If this is the folder of a single checkpoint, that one is returned, even if it is damaged.
  std::optional<std::filesystem::path> find(std::optional<int64_t> step, const std::string& tag) const;

  // Returns all checkpoints, the oldest first.
  std::vector<std::filesystem::path> list() const;

  // Returns the numbered subfolders, the last saved first.
  std::vector<Entry> numbered() const;

  // Returns the subfolders global_stepN, the highest step first.
  std::vector<Entry> named_by_step() const;

  // Returns the subfolder that the file `latest` names. A numbered one is ignored, since its number already orders it.
  std::optional<std::filesystem::path> named_as_latest() const;

 private:
  std::vector<std::filesystem::path> subfolders() const;
  std::optional<std::filesystem::path> find_numbered(std::optional<int64_t> step, const std::string& tag) const;
  std::optional<std::filesystem::path> find_named(std::optional<int64_t> step, const std::string& tag) const;
  std::optional<std::filesystem::path> find_unnamed(std::optional<int64_t> step) const;
  std::optional<std::filesystem::path> find_previous() const;
  std::optional<std::filesystem::path> find_in_place_of_unfinished() const;
  [[noreturn]] void refuse_missing(const std::string& what) const;

  std::filesystem::path path_;
};

}  // namespace drawbar::checkpoint
