// Builds the header of a safetensors file, so that a file's checksum can be computed without writing it.
#pragma once

#include "drawbar/safetensors.hpp"

namespace drawbar::checkpoint {

// Returns all the bytes that precede the tensors' data. `file` is used only in error messages.
std::string safetensors_header(const std::filesystem::path& file,
                               const std::vector<SafetensorsWriter::Heading>& headings,
                               const std::map<std::string, std::string>& metadata);

}  // namespace drawbar::checkpoint
