#include "checkpoint/manifest.hpp"

#include <fstream>

#include "checkpoint/checkpoint_folder.hpp"
#include "drawbar/util/checksum.hpp"
#include "drawbar/util/files.hpp"
#include "drawbar/util/json.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::data {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Cluster, limits, first_batch, drawn)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(SavedPosition, name, samples, samples_used, clusters, order,
                                                shuffles_like_torch)
}  // namespace drawbar::data

namespace drawbar::checkpoint {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Manifest::Tensor, names, shape, initial_shape, is_frozen, is_left_out,
                                                is_packed)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Manifest::File, bytes, checksum)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Manifest, run, tag, user_json, steps, skipped_steps, global_batch,
                                                precision, precision_state, rates, datasets, tensors, files,
                                                frozen_files)

namespace {

namespace fs = std::filesystem;
using util::Checksum;
using util::Json;

constexpr const char* format = "drawbar checkpoint";
constexpr int version = 2;
constexpr uint64_t most_manifest_bytes = uint64_t{256} << 20U;

[[noreturn]] void refuse(const fs::path& file, const std::string& fault) {
  throw InputError(file.string() + ": " + fault +
                   "; restore it from a copy, or load an earlier checkpoint (--resume-from STEP)");
}

// Counts are bounded, so that arithmetic on them cannot overflow.
bool is_count(int64_t number) { return number >= 0 && number <= int64_t{1} << 56; }

// Returns the checksum of the text after the checksum's own line. It ignores carriage returns, since line ends may have
// been converted.
std::string checksum_of(std::string text) {
  text.erase(0, text.find('\n', text.find("\"checksum\"")) + 1);
  std::erase(text, '\r');
  return Checksum().add(text).text();
}

bool is_valid(const data::SavedPosition& dataset) {
  const auto is_valid_cluster = [&](const data::Cluster& cluster) {
    return is_count(cluster.drawn) && is_count(cluster.first_batch) && std::ranges::all_of(cluster.limits, is_count);
  };
  const auto falls = [](const data::Cluster& a, const data::Cluster& b) {
    return !std::ranges::equal(a.limits, b.limits, std::less_equal());
  };
  return is_count(dataset.samples_used) && std::ranges::all_of(dataset.clusters, is_valid_cluster) &&
         std::ranges::adjacent_find(dataset.clusters, falls) == dataset.clusters.end();
}

bool is_valid(const Manifest& manifest) {
  const auto is_named_by_digits = [](const Manifest::File& file) {
    return file.checksum.size() == 16 && file.checksum.find_first_not_of("0123456789abcdef") == std::string::npos;
  };
  return std::ranges::all_of(manifest.frozen_files, is_named_by_digits) && is_count(manifest.steps) &&
         manifest.skipped_steps >= 0 && manifest.steps >= manifest.skipped_steps && manifest.global_batch > 0 &&
         !manifest.files.empty() &&
         std::ranges::all_of(manifest.datasets, [](const auto& dataset) { return is_valid(dataset); }) &&
         std::ranges::none_of(manifest.tensors, [](const auto& tensor) { return tensor.names.empty(); });
}

}  // namespace

std::string file_name_of(size_t rank) { return "rank-" + std::to_string(rank) + ".safetensors"; }

std::string frozen_file_name(const std::string& checksum) { return "frozen-" + checksum + ".safetensors"; }

std::optional<fs::path> find_frozen_file(const fs::path& folder, const Manifest::File& file) {
  for (const fs::path& place : {folder, folder / "..", folder / "../.."}) {
    if (std::error_code ignored; fs::exists(place / frozen_file_name(file.checksum), ignored))
      return fs::canonical(place) / frozen_file_name(file.checksum);
  }
  return std::nullopt;
}

std::vector<StoredFile> files_of(const fs::path& folder, const Manifest& manifest) {
  std::vector<StoredFile> files = files_in(folder, manifest);
  std::vector<std::string> missing;
  for (auto& [path, file] : std::span(files).subspan(manifest.files.size())) {
    const std::optional<fs::path> found = find_frozen_file(folder, file);
    found ? void(path = *found) : missing.push_back(path.filename());
  }
  if (missing.empty()) return files;
  throw InputError(folder.string() + ": it lacks its frozen weights, " + util::listed(missing) +
                   "; copy that from its run's folder or another of its checkpoints, or give the model those "
                   "weights and make the load not strict (load_module_strict=False)");
}

std::vector<StoredFile> files_in(const fs::path& draft, const Manifest& manifest) {
  std::vector<StoredFile> files;
  files.reserve(manifest.files.size() + manifest.frozen_files.size());
  for (const Manifest::File& file : manifest.files) files.emplace_back(draft / file_name_of(files.size()), file);
  for (const Manifest::File& file : manifest.frozen_files)
    files.emplace_back(draft / frozen_file_name(file.checksum), file);
  return files;
}

std::string checksum_of_file(const fs::path& file) {
  std::ifstream stream(file, std::ios::binary);
  std::string block(size_t{1} << 20U, '\0');
  Checksum checksum;
  while (stream.read(block.data(), std::ssize(block)).gcount() > 0)
    checksum.add(std::string_view{block.data(), static_cast<size_t>(stream.gcount())});
  return checksum.text();
}

std::string text_of(const Manifest& manifest) {
  Json json = manifest;
  json["format"] = format;
  json["version"] = version;
  const std::string members = json.dump(1).substr(2) + "\n";
  return "{\n \"checksum\": \"" + Checksum().add(members).text() + "\",\n" + members;
}

void write_manifest(const fs::path& folder, const Manifest& manifest) {
  util::NewFile file(folder / manifest_name);
  file.write(text_of(manifest));
  file.publish();
}

Manifest read_manifest(const fs::path& folder) {
  if (is_of_deepspeed(folder)) {
    throw InputError(folder.string() +
                     ": DeepSpeed wrote this checkpoint, and only Drawbar's Python package reads those; load it there "
                     "and save it again, or take its weights with `drawbar export`");
  }
  const fs::path file = folder / manifest_name;
  return parse_manifest(util::read_text(file, "checkpoint's manifest", most_manifest_bytes), file);
}

Manifest parse_manifest(const std::string& text, const fs::path& file) {
  Json json;
  try {
    json = util::parse_object(text, "it");
  } catch (const InputError& fault) {
    refuse(file, fault.what());
  }
  if (json["format"] != format || !json["version"].is_number())
    refuse(file, "it is no manifest of a Drawbar checkpoint");
  if (json["version"] > version)
    throw InputError(file.string() + ": its format has version " + json["version"].dump() +
                     "; load it with a newer Drawbar");
  if (json["checksum"] != checksum_of(text)) refuse(file, "it does not match its own checksum");
  try {
    if (Manifest manifest = json; is_valid(manifest)) return manifest;
  } catch (const Json::exception& fault) {
    refuse(file, fault.what());
  }
  refuse(file, "it holds an impossible value");
}

void verify_file(const StoredFile& stored) {
  const auto& [file, expected] = stored;
  std::error_code error;
  const uint64_t bytes = fs::file_size(file, error);
  if (error) refuse(file, "cannot read it: " + error.message());
  if (bytes != expected.bytes)
    refuse(file, "it has " + std::to_string(bytes) + " bytes instead of " + std::to_string(expected.bytes));
  if (const std::string checksum = checksum_of_file(file); checksum != expected.checksum)
    refuse(file, "its checksum is " + checksum + " instead of " + expected.checksum);
}

}  // namespace drawbar::checkpoint
