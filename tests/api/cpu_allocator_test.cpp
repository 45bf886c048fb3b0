// The arena for large CPU tensors.
#include <ATen/ops/full.h>
#include <unistd.h>

#include <fstream>

#include "api/runtime.hpp"
#include "support/check.hpp"

namespace drawbar::test::cpu_allocator_test {
namespace {

int64_t resident_megabytes() {
  int64_t mapped = 0;
  int64_t resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return resident * sysconf(_SC_PAGESIZE) >> 20;
}

TEST_CASE("the CPU allocator's peak memory does not grow from free gaps that are too small for a tensor") {
  const runtime::MemoryCache cache;
  const auto filled = [](int64_t kilobytes) { return at::full({kilobytes << 10}, 7, at::kByte); };
  const int64_t before = resident_megabytes();
  std::vector<at::Tensor> freed;
  std::vector<at::Tensor> between;
  for (int i = 0; i < 8; ++i) {
    freed.push_back(filled(32 << 10));
    between.push_back(filled(100));
  }
  freed.clear();
  CHECK(resident_megabytes() - before >= 250);

  // If all gaps stayed resident, the growth would be 512 MiB. The arena may keep 32 MiB of them.
  const at::Tensor large = filled(256 << 10);
  CHECK(resident_megabytes() - before < 320);
  for (const at::Tensor& kept : between) CHECK(kept.equal(filled(100)));
}

}  // namespace
}  // namespace drawbar::test::cpu_allocator_test
