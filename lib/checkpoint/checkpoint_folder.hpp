// What lies in the folder of one checkpoint, which Drawbar or DeepSpeed has written.
#pragma once

#include "checkpoint/manifest.hpp"

namespace drawbar::checkpoint {

// The suffix of the empty files by which ranks tell each other something through a draft's folder.
constexpr std::string_view note_suffix = ".note";

// While a decoupled save is under way, this subfolder of its draft has hard links to the checkpoint before it.
constexpr const char* previous_name = "previous.part";

// The files of a checkpoint that lie directly in this folder, without those that the program has put there.
std::vector<std::filesystem::path> own_files_in(const std::filesystem::path& folder);
std::vector<std::filesystem::path> deepspeed_files_in(const std::filesystem::path& folder);

// If both engines have saved into the folder, the later save counts.
bool is_of_deepspeed(const std::filesystem::path& folder);

// True if the folder is that of one checkpoint, even a damaged one.
bool is_one_checkpoint(const std::filesystem::path& folder);

std::optional<Manifest> manifest_if_whole(const std::filesystem::path& folder);

// True if the manifest is whole and each rank's file is there. Their contents are not checked.
bool has_all_files(const std::filesystem::path& folder);

// The step of a checkpoint that DeepSpeed has written is known only from a name such as global_step200.
std::optional<int64_t> step_of(const std::filesystem::path& folder);

// Throws for a file or folder that another rank has made, and that this rank does not find.
[[noreturn]] void refuse_unshared(const std::filesystem::path& path, int rank);

}  // namespace drawbar::checkpoint
