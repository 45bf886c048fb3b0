#include "drawbar/util/files.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <array>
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

std::string read_text(const std::filesystem::path& file, const std::string& role, uint64_t most_bytes) {
  return decode_text(read_file(file, role, most_bytes), file);
}

// /dev/null is opened in the wrong direction, so that using the stream still fails.
void reserve_standard_streams() {
  for (const int descriptor : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(descriptor, F_GETFD) < 0) open("/dev/null", descriptor == STDIN_FILENO ? O_WRONLY : O_RDONLY);
  }
}

}  // namespace drawbar::util
