#include "config/mesh_keys.hpp"

#include "config/python_keys.hpp"
#include "config/settings.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::config {
namespace {

constexpr const char* sequence_key = "sequence_parallel_size";
constexpr const char* tensor_key = "tensor_parallel.autotp_size";
constexpr const char* expert_key = "expert_parallel.autoep_size";
constexpr std::array shard_keys{"zero_optimization.zero_hpz_partition_size", "zero_optimization.mics_shard_size"};

int size_at(Reader& reader, const char* path) {
  return static_cast<int>(std::max<int64_t>(reader.setting<int64_t>(path), 1));
}

MeshShape read_sizes(Reader& reader) {
  reader.block("tensor_parallel");
  reader.block("expert_parallel");
  const int experts = size_at(reader, expert_key);
  return {size_at(reader, sequence_key), size_at(reader, tensor_key),
          reader.setting<bool>("expert_parallel.enabled") ? experts : 1};
}

// Returns false, and reports it, unless the size divides the ranks.
bool fits_ranks(Reader& reader, const std::string& path, int64_t size, int ranks, const std::string& which = "") {
  if (ranks % size == 0) return true;
  std::vector<std::string> divisors;
  for (int divisor = 1; divisor <= ranks; ++divisor) {
    if (ranks % divisor == 0) divisors.push_back(std::to_string(divisor));
  }
  reader.error(path, util::quote(path) + " is " + std::to_string(size) + ", which does not divide the " +
                         std::to_string(ranks) + (ranks == 1 ? " rank" : " ranks") + which +
                         "; start other ranks, or use " + (ranks == 1 ? "" : "one of ") + util::listed(divisors));
  return false;
}

}  // namespace

MeshShape mesh_shape_of(const Document& document) {
  Reader reader(document);
  const MeshShape shape = read_sizes(reader);
  Diagnostics{.errors = reader.diagnostics().errors, .warnings = {}, .notes = {}}.report();
  return shape;
}

int64_t read_shard_size(Reader& reader) {
  const int size = std::max(size_at(reader, shard_keys[0]), size_at(reader, shard_keys[1]));
  return size > 1 ? size : 0;
}

void read_mesh(Reader& reader, Settings& settings, Json& resolved) {
  MeshShape& mesh = settings.mesh = read_sizes(reader);
  const int ranks = settings.ranks;
  if (!fits_ranks(reader, tensor_key, mesh.tensor, ranks)) mesh.tensor = 1;
  if (!fits_ranks(reader, sequence_key, mesh.sequence, ranks / mesh.tensor,
                  mesh.tensor > 1 ? " that tensor parallelism leaves" : ""))
    mesh.sequence = 1;
  if (!fits_ranks(reader, expert_key, mesh.expert, ranks)) mesh.expert = 1;
  settings.ranks_per_sample = mesh.sequence * mesh.tensor;

  if (mesh.sequence > 1) resolved[sequence_key] = mesh.sequence;
  if (mesh.tensor > 1) resolved["tensor_parallel"] = {{"autotp_size", mesh.tensor}};
  if (mesh.expert > 1) resolved["expert_parallel"] = {{"enabled", true}, {"autoep_size", mesh.expert}};
  for (const char* key : {sequence_key, "tensor_parallel", "expert_parallel"}) {
    if (resolved.contains(key)) add_python_key(reader, key, settings);
  }
  if (reader.value(expert_key) > 1 && reader.value("expert_parallel.enabled").is_null())
    reader.warn(expert_key, util::quote(expert_key) + R"( has no effect unless its block has "enabled": true)");

  for (const char* key : shard_keys) {
    const int size = size_at(reader, key);
    // A config for several hosts is often tried on fewer ranks, which then form one group.
    if (size < ranks) fits_ranks(reader, key, size, ranks);
    if (size > 1 && size != read_shard_size(reader))
      reader.error(key, util::quote(shard_keys[0]) + " and " + util::quote(shard_keys[1]) + " differ; keep one");
  }
}

}  // namespace drawbar::config
