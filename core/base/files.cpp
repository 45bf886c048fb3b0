#include "drawbar/util/files.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <boost/locale/encoding_utf.hpp>
#include <cerrno>
#include <cstring>
#include <fstream>

#include "drawbar/error.hpp"

namespace drawbar::util {

std::string read_file(const std::filesystem::path& file, const std::string& role, uint64_t most_bytes) {
  const auto refuse = [&](const std::string& why) {
    return InputError(file.string() + ": cannot read the " + role + ": " + why);
  };
  std::error_code unknown_size;
  if (std::filesystem::is_directory(file, unknown_size)) throw refuse("it is a folder; name a file");
  std::ifstream stream(file, std::ios::binary);
  if (!stream) throw refuse(std::string(std::strerror(errno)) + "; check the path");

  const std::string too_large = "it is larger than the limit of " + std::to_string(most_bytes >> 20U) + " MiB";
  const uint64_t size = std::filesystem::file_size(file, unknown_size);
  if (!unknown_size && size > most_bytes) throw refuse(too_large);
  std::string bytes;
  bytes.reserve(unknown_size ? 0 : size);
  std::array<char, 65536> block{};
  while (stream.read(block.data(), block.size()).gcount() > 0) {
    bytes.append(block.data(), static_cast<size_t>(stream.gcount()));
    if (bytes.size() > most_bytes) throw refuse(too_large);
  }
  if (stream.bad()) throw refuse(std::strerror(errno));
  return bytes;
}

std::string decode_text(std::string bytes) {
  if (bytes.starts_with("\xEF\xBB\xBF")) return bytes.erase(0, 3);
  const bool little_endian = bytes.starts_with("\xFF\xFE");
  if (!little_endian && !bytes.starts_with("\xFE\xFF")) return bytes;
  std::u16string units;
  for (size_t i = 2; i + 1 < bytes.size(); i += 2) {
    const auto low = static_cast<unsigned char>(bytes[little_endian ? i : i + 1]);
    const auto high = static_cast<unsigned char>(bytes[little_endian ? i + 1 : i]);
    units += static_cast<char16_t>((high * 256) + low);
  }
  return boost::locale::conv::utf_to_utf<char>(units);
}

void require_utf8(std::string_view text, const std::string& name, int64_t first_line) {
  namespace utf = boost::locale::utf;
  for (const auto* next = text.begin(); next != text.end();) {
    const auto* start = next;
    if (utf::is_valid_codepoint(utf::utf_traits<char>::decode(next, text.end()))) continue;
    throw InputError(name + ":" + std::to_string(std::count(text.begin(), start, '\n') + first_line) +
                     ": this is not UTF-8; save the text in that encoding");
  }
}

// Each is opened the wrong way round, so using it still fails.
void reserve_standard_streams() {
  for (const int descriptor : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(descriptor, F_GETFD) < 0) open("/dev/null", descriptor == STDIN_FILENO ? O_WRONLY : O_RDONLY);
  }
}

}  // namespace drawbar::util
