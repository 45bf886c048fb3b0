#include "nccl_fabric.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

namespace simulated_gpu {

size_t Pipe::write(const std::byte* data, size_t bytes) {
  const size_t length = std::min(bytes, ring.size() - (written - consumed));
  const size_t at = written % ring.size();
  const size_t before_the_end = std::min(length, ring.size() - at);
  std::copy_n(data, before_the_end, ring.data() + at);
  std::copy_n(data + before_the_end, length - before_the_end, ring.data());
  written += length;
  return length;
}

size_t Pipe::read(std::byte* data, size_t bytes) {
  const size_t length = std::min(bytes, written - consumed);
  const size_t at = consumed % ring.size();
  const size_t before_the_end = std::min(length, ring.size() - at);
  std::copy_n(ring.data() + at, before_the_end, data);
  std::copy_n(ring.data(), length - before_the_end, data + before_the_end);
  consumed += length;
  return length;
}

// The id is the path of a descriptor, which stays open.
bool Fabric::make(ncclUniqueId& id) {
  const int file = memfd_create("simulated NCCL", MFD_CLOEXEC);
  id = {};
  std::snprintf(id.internal, sizeof(id.internal), "/proc/%d/fd/%d", getpid(), file);
  return file >= 0 && ftruncate(file, sizeof(Fabric)) == 0;
}

Fabric* Fabric::open(const ncclUniqueId& id) {
  const int file = ::open(id.internal, O_RDWR | O_CLOEXEC);
  if (file < 0) return nullptr;
  void* memory = mmap(nullptr, sizeof(Fabric), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  return memory != MAP_FAILED ? static_cast<Fabric*>(memory) : nullptr;
}

}  // namespace simulated_gpu
