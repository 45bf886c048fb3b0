#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "drawbar/error.hpp"
#include "drawbar/util/files.hpp"

namespace drawbar::util {

MappedFile::MappedFile(const std::filesystem::path& file, const std::string& role) {
  std::error_code unknown;
  const size_t size = std::filesystem::file_size(file, unknown);
  const int descriptor = unknown || size == 0 ? -1 : open(file.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) {
    const auto text = std::make_shared<std::string>(read_file(file, role, uint64_t{8} << 30U));
    bytes_ = std::as_bytes(std::span(*text));
    owner_ = text;
    return;
  }
  void* start = mmap(nullptr, size, PROT_READ, MAP_SHARED, descriptor, 0);
  const int error = errno;
  close(descriptor);
  if (start == MAP_FAILED)
    throw InputError(file.string() + ": cannot map the " + role + ": " + std::strerror(error) +
                     "; copy it to a local disk");
  owner_ = std::shared_ptr<void>(start, [size](void* mapped) { munmap(mapped, size); });
  bytes_ = {static_cast<const std::byte*>(start), size};
}

}  // namespace drawbar::util
