// The start of a safetensors file, by which one's checksum can be known without writing it.
#pragma once

#include "drawbar/safetensors.hpp"

namespace drawbar::checkpoint {

// All the bytes before those of the tensors. `file` is for messages.
std::string safetensors_header(const std::filesystem::path& file,
                               const std::vector<SafetensorsWriter::Heading>& headings,
                               const std::map<std::string, std::string>& metadata);

}  // namespace drawbar::checkpoint
