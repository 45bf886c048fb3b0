// A checkpoint's manifest.json.
#pragma once

#include <filesystem>
#include <map>
#include <optional>

#include "data/position.hpp"

namespace drawbar::checkpoint {

// Everything in a checkpoint that is not a tensor. docs/formats.md describes the file.
struct Manifest {
  struct Tensor {
    std::vector<std::string> names;  // its pieces are stored under the first name
    std::vector<int64_t> shape;
    std::vector<int64_t> initial_shape{};  // the shape at construction, if it has been resized since
    bool is_frozen = false;
    bool is_left_out = false;  // true if the checkpoint omits its values
    bool is_packed = false;    // true if its values must never be cast
  };
  struct File {
    uint64_t bytes = 0;
    std::string checksum;
  };

  std::string run;
  std::string tag;
  std::string user_json;
  int64_t steps = 0;
  int64_t skipped_steps = 0;
  int64_t global_batch = 0;
  std::string precision;  // the plugin and its options, as JSON
  std::vector<double> precision_state;
  std::map<std::string, double> rates;  // the learning rates that the program has set, by group index
  std::vector<data::SavedPosition> datasets;
  std::vector<Tensor> tensors;
  std::vector<File> files;           // one for each rank
  std::vector<File> frozen_files{};  // hard links to the same files, in all checkpoints of a run
};

constexpr const char* manifest_name = "manifest.json";

// The names of a checkpoint's files follow from the ranks and the checksums, so a manifest cannot name another file.
std::string file_name_of(size_t rank);
std::string frozen_file_name(const std::string& checksum);

// Looks for a file of frozen weights in the checkpoint's folder, and in the two around it, where earlier releases put
// it.
std::optional<std::filesystem::path> find_frozen_file(const std::filesystem::path& folder, const Manifest::File& file);

// The path of a checkpoint's file, with its expected size and checksum.
using StoredFile = std::pair<std::filesystem::path, Manifest::File>;

// The ranks' files and the frozen ones. Throws InputError if one of the latter is missing.
std::vector<StoredFile> files_of(const std::filesystem::path& folder, const Manifest& manifest);

// The same, for a draft that has or gets all of them.
std::vector<StoredFile> files_in(const std::filesystem::path& draft, const Manifest& manifest);

std::string checksum_of_file(const std::filesystem::path& file);

std::string text_of(const Manifest& manifest);
void write_manifest(const std::filesystem::path& folder, const Manifest& manifest);

// These throw InputError, naming the file, if it is damaged.
Manifest parse_manifest(const std::string& text, const std::filesystem::path& file);
Manifest read_manifest(const std::filesystem::path& folder);
void verify_file(const StoredFile& stored);

}  // namespace drawbar::checkpoint
