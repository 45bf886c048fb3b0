#include "train/data_formats.hpp"

#include <array>
#include <cstring>
#include <regex>

#include "drawbar/error.hpp"

namespace drawbar::train {
namespace {

using namespace std::string_view_literals;

struct BinaryFormat {
  size_t offset;
  std::string_view magic;
  const char* name;
  const char* fix;
};

constexpr const char* table_fix = "write its texts as JSON lines, as Dataset.to_json of `datasets` does";
constexpr const char* array_fix = "write its tokens with numpy.save";
constexpr std::array binary_formats{
    BinaryFormat{0, "\x1F\x8B\x08", "compressed with gzip", "unpack it with gunzip"},
    BinaryFormat{0, "\x28\xB5\x2F\xFD", "compressed with zstd", "unpack it with unzstd"},
    BinaryFormat{1, "7zXZ\0"sv, "compressed with xz", "unpack it with unxz"},
    BinaryFormat{4, "1AY&SY", "compressed with bzip2", "unpack it with bunzip2"},
    BinaryFormat{0, "PK\x03\x04", "a zip archive, as .npz and .pt files are",
                 "unpack it, or write its tokens with numpy.save"},
    BinaryFormat{257, "ustar\0"sv, "a tar archive", "unpack it with tar"},
    BinaryFormat{257, "ustar  \0"sv, "a tar archive", "unpack it with tar"},
    BinaryFormat{0, "PAR1\x15", "a Parquet table", table_fix},
    BinaryFormat{0, "ARROW1\0"sv, "an Arrow table", table_fix},
    BinaryFormat{0, "\xFF\xFF\xFF\xFF", "an Arrow table", table_fix},
    BinaryFormat{0, "\x89HDF", "an HDF5 file", array_fix},
    BinaryFormat{0, "\x80\x04\x95", "a pickle", array_fix},
    BinaryFormat{0, "\x80\x05\x95", "a pickle", array_fix},
    BinaryFormat{0, "\x93NUMPY", "a NumPy array", "name this file itself, without --token-type text"},
    BinaryFormat{0, "\xFF\xFE\0\0"sv, "UTF-32 text", "save it as UTF-8"},
    BinaryFormat{0, "\0\0\xFE\xFF"sv, "UTF-32 text", "save it as UTF-8"},
};

}  // namespace

// After the magic come two bytes of version, the header's length, and a Python dict as text.
std::optional<TokenLayout> read_npy_header(std::string_view bytes, const std::string& file) {
  if (!bytes.starts_with("\x93NUMPY")) return std::nullopt;
  const auto require = [&](bool condition, const char* fault) {
    if (!condition) throw InputError(file + ": this .npy file " + fault + "; save the tokens as one array of integers");
  };
  constexpr uint32_t longest_header = 10000;  // NumPy's own limit
  require(bytes.size() >= 12, "is cut short");
  const size_t start = bytes[6] == 1 ? 10 : 12;
  uint32_t length = 0;
  std::memcpy(&length, &bytes[8], start - 8);
  require(length <= longest_header && length <= bytes.size() - start, "has a damaged header");
  const std::string header(bytes.substr(start, length));

  static const std::regex type_pattern(R"('descr': ?'[<|]([iu])([1248])')");
  static const std::regex shape_pattern(R"('shape': ?\((\d{1,15}),(?: ?(\d{1,15}))?\))");
  std::smatch type;
  std::smatch shape;
  require(std::regex_search(header, type, type_pattern), "holds no little-endian integers");
  require(std::regex_search(header, shape, shape_pattern), "has neither one nor two dimensions");
  require(!shape[2].matched || header.find("True") == std::string::npos, "is in Fortran order");
  const TokenLayout layout{start + length, std::stoul(type[2]), type[1] == "i"};
  const double count = std::stod(shape[1]) * (shape[2].matched ? std::stod(shape[2]) : 1);
  require(count * static_cast<double>(layout.width) == static_cast<double>(bytes.size() - layout.offset),
          "is cut short, or longer than its shape");
  return layout;
}

void refuse_binary_format(std::string_view bytes, const std::string& file) {
  for (const BinaryFormat& format : binary_formats) {
    if (bytes.size() > format.offset && bytes.substr(format.offset).starts_with(format.magic))
      throw InputError(file + ": it is " + format.name + "; " + format.fix);
  }
}

}  // namespace drawbar::train
