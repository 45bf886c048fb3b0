#include <iomanip>
#include <iostream>
#include <ranges>
#include <regex>

#include "cli/commands.hpp"
#include "drawbar/checkpoint_reader.hpp"
#include "drawbar/error.hpp"
#include "drawbar/util/json.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::cli {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void refuse_empty(const fs::path& run) {
  throw InputError(run.string() + ": it holds no checkpoint; give the --out of a run, or the folder that it saves to");
}

// Trainer and Accelerate make a folder for each save, which is then that checkpoint's run folder. Returns the last
// first.
std::vector<fs::path> folders_of_saves(const fs::path& run) {
  static const std::regex pattern(R"(checkpoint[-_](\d{1,18}))");
  std::multimap<int64_t, fs::path, std::greater<>> numbered;
  for (const fs::directory_entry& entry :
       fs::is_directory(run) ? fs::directory_iterator(run) : fs::directory_iterator()) {
    const std::string name = entry.path().filename();
    if (std::smatch parts; std::regex_match(name, parts, pattern) && !is_checkpoint(entry))
      numbered.emplace(std::stoll(parts[1]), entry);
  }
  const auto folders = std::views::values(numbered);
  return {folders.begin(), folders.end()};
}

std::vector<fs::path> all_checkpoints(const fs::path& run) {
  std::vector<fs::path> found = list_checkpoints(run);
  for (const fs::path& folder : folders_of_saves(run) | std::views::reverse)
    std::ranges::copy(list_checkpoints(folder), std::back_inserter(found));
  return found;
}

void print_row(const std::optional<int64_t>& step, uint64_t bytes, const fs::path& folder, const std::string& remark) {
  std::cout << std::setw(10) << (step ? std::to_string(*step) : "?") << std::setw(11) << std::fixed
            << std::setprecision(1) << static_cast<double>(bytes) / (1 << 20) << "  " << folder.string()
            << (remark.empty() ? "" : "  " + remark) << '\n';
}

void print_row_of(const fs::path& folder) {
  if (!is_checkpoint_of_deepspeed(folder)) {
    const CheckpointInfo saved = read_checkpoint_info(folder);
    return print_row(saved.step, saved.bytes, folder, saved.tag.empty() ? "" : util::quote(saved.tag));
  }
  uint64_t bytes = 0;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder))
    bytes += entry.is_regular_file() ? entry.file_size() : 0;
  print_row(step_of_checkpoint(folder), bytes, folder, "(DeepSpeed's)");
}

int show(const fs::path& folder) {
  if (is_checkpoint_of_deepspeed(folder) || (has_python_package() && read_checkpoint_info(folder).user_json.empty()))
    go_on_in_python({"show", folder});
  const CheckpointWeights weights(folder);
  std::cout << weights.describe();
  if (!weights.info().user_json.empty())
    std::cout << "user JSON: " << util::show(util::Json::parse(weights.info().user_json)) << '\n';
  return 0;
}

}  // namespace

fs::path chosen_checkpoint(const CheckpointChoice& choice) {
  const LoadOptions options{.step = choice.step, .tag = choice.tag};
  const std::vector<fs::path> saves = folders_of_saves(choice.run);
  if (saves.empty() || !list_checkpoints(choice.run).empty()) {
    if (const std::optional<fs::path> found = find_checkpoint(choice.run, options)) return *found;
  } else if (!choice.step && choice.tag.empty()) {
    for (const fs::path& folder : saves) {
      if (const std::optional<fs::path> found = find_checkpoint(folder)) return *found;
      util::warn(folder.string() + ": it holds no whole checkpoint, so it is passed over");
    }
  } else {
    for (const fs::path& folder : all_checkpoints(choice.run) | std::views::reverse) {
      if ((!choice.step || step_of_checkpoint(folder) == choice.step) &&
          (choice.tag.empty() || folder.filename() == choice.tag))
        return folder;
    }
    throw InputError(choice.run.string() +
                     ": it has no such checkpoint; `drawbar checkpoints` lists those that it has");
  }
  if (list_checkpoints(choice.run).empty()) refuse_empty(choice.run);
  throw InputError(choice.run.string() + ": no file `latest` names one of its checkpoints; choose one with --tag");
}

int checkpoints(const CheckpointChoice& choice, bool shows_one) {
  if (shows_one) return show(chosen_checkpoint(choice));
  std::vector<fs::path> folders = all_checkpoints(choice.run);
  // An unfinished save may have kept the only one.
  if (folders.empty()) folders.push_back(chosen_checkpoint(choice));
  std::cout << "      step        MiB  folder\n";
  for (const fs::path& folder : folders) {
    // A checkpoint that is damaged, or that the run removes meanwhile, must not hide the others.
    try {
      print_row_of(folder);
    } catch (const InputError& fault) {
      util::warn(fault.what());
    }
  }
  return 0;
}

}  // namespace drawbar::cli
