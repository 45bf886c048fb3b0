#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace drawbar::process {

// All of a file or a pipe. Throws InputError, which calls the file `role`, if it cannot be read or is too large.
std::string read_file(const std::filesystem::path& file, const std::string& role, uint64_t most_bytes);

// UTF-8 from text as editors save it: UTF-8 with or without a byte-order mark, or UTF-16 with one.
std::string decode_text(std::string bytes);

// Throws InputError, which names the line, unless the text is UTF-8.
void require_utf8(std::string_view text, const std::string& name, int64_t first_line = 1);

}  // namespace drawbar::process
