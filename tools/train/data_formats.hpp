// Tells what a data file holds from its first bytes, so that no format is trained on as if it were text.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace drawbar::train {

// A flat array of little-endian integers within a file.
struct TokenLayout {
  size_t offset = 0;
  size_t width = 1;
  bool is_signed = false;
};

// Returns nothing unless the bytes are NumPy's .npy. Throws InputError, naming `file`, if that holds no complete array
// of integers.
std::optional<TokenLayout> read_npy_header(std::string_view bytes, const std::string& file);

// Throws InputError, which says how to convert it, for an archive, a table or another known binary format.
void refuse_binary_format(std::string_view bytes, const std::string& file);

}  // namespace drawbar::train
