// A checkpoint's manifest.json.
#pragma once

#include <filesystem>
#include <map>
#include <optional>

#include "data/position.hpp"

namespace drawbar::checkpoint {

// All of a checkpoint that is no tensor. docs/checkpoints.md describes the file.
struct Manifest {
  struct Tensor {
    std::vector<std::string> names;  // its pieces go by the first
    std::vector<int64_t> shape;
    std::vector<int64_t> initial_shape{};  // as the model was built, if it has been resized since
    bool is_frozen = false;
    bool is_left_out = false;  // its values are in no file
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
  std::map<std::string, double> rates;  // that the program has set, by the group's number
  std::vector<data::SavedPosition> datasets;
  std::vector<Tensor> tensors;
  std::vector<File> files;           // by rank
  std::vector<File> frozen_files{};  // which all checkpoints of the run share
};

constexpr const char* manifest_name = "manifest.json";

// The names of a checkpoint's files follow from the ranks and the checksums, so a manifest cannot name another file.
std::string file_name_of(size_t rank);
std::string frozen_file_name(const std::string& checksum);

// In the checkpoint's folder or one of the two around it. Nothing if it is in none.
std::optional<std::filesystem::path> find_frozen_file(const std::filesystem::path& folder, const Manifest::File& file);

// A file of a checkpoint, and what it must be.
using StoredFile = std::pair<std::filesystem::path, Manifest::File>;

// The ranks' files and the frozen ones. Throws InputError if one of the latter is missing.
std::vector<StoredFile> files_of(const std::filesystem::path& folder, const Manifest& manifest);

std::string checksum_of_file(const std::filesystem::path& file);

void write_manifest(const std::filesystem::path& folder, const Manifest& manifest);

// Both throw InputError, naming the file, if it is damaged.
Manifest read_manifest(const std::filesystem::path& folder);
void verify_file(const StoredFile& stored);

}  // namespace drawbar::checkpoint
