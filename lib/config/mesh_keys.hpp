// The keys that lay the ranks out as a mesh: sequence, tensor and expert parallelism, and hybrid sharding.
#pragma once

#include "config/reader.hpp"
#include "drawbar/resolved_config.hpp"

namespace drawbar::config {

struct Settings;

// Sets the mesh and the data-parallel size from `settings.ranks`. If a size does not fit, that is reported and it is 1.
void read_mesh(Reader& reader, Settings& settings, Json& resolved);

// Reads only the sizes. Throws InputError if one is no number.
MeshShape mesh_shape_of(const Document& document);

// Returns the size of hybrid sharding's groups, or 0 if it is off.
int64_t read_shard_size(Reader& reader);

}  // namespace drawbar::config
