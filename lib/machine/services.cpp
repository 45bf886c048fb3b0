#include "machine/services.hpp"

#include <ATen/Parallel.h>

#include <drawbar/sdk/plugin.hpp>

#include "drawbar/util/log.hpp"
#include "host/optimizer.hpp"
#include "machine/cpu_features.hpp"
#include "machine/linear_algebra.hpp"
#include "sparse/rows.hpp"

namespace drawbar::machine {
namespace {

void parallel_for(int64_t count, void (*task)(void*, int64_t), void* context) noexcept {
  at::parallel_for(0, count, 1, [=](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) task(context, index);
  });
}

int32_t has_fast_matmul(drawbar_device device, drawbar_type type) noexcept {
  const bool is_fast =
      device.type != DRAWBAR_CPU || type == DRAWBAR_FP32 || (type == DRAWBAR_BF16 && cpu_features().has_fast_bf16());
  return is_fast ? 1 : 0;
}

void fail_tile(const drawbar_tile* tile, drawbar_status status) noexcept {
  const auto& call = *static_cast<const host::TileCall*>(tile);
  if (status.code == DRAWBAR_SUCCESS || call.code != DRAWBAR_SUCCESS) return;
  call.code = status.code;
  call.message = status.message != nullptr ? status.message : "it failed";
}

void* scratch(const drawbar_tile* tile, int64_t bytes) noexcept {
  // NOLINTNEXTLINE(cppcoreguidelines-no-malloc): calloc leaves the pages that are never used untouched
  void* memory = bytes >= 0 ? std::calloc(static_cast<size_t>(std::max<int64_t>(bytes, 1)), 1) : nullptr;
  if (memory != nullptr) return static_cast<const host::TileCall*>(tile)->scratch.emplace_back(memory, std::free).get();
  const std::string message = "there are no " + std::to_string(bytes) + " bytes of scratch memory";
  fail_tile(tile, drawbar_fail(DRAWBAR_FAILURE, message.c_str()));
  return nullptr;
}

// Turns a function of a sized struct into a service, which returns a status where the function throws.
template <class Request, auto function>
drawbar_status service(const Request* request) noexcept {
  return sdk::guarded([&] { function(host::read_sized<Request>(request)); });
}

}  // namespace

const drawbar_host& services() {
  static constexpr drawbar_host table{
      .struct_size = sizeof(drawbar_host),
      .warn = [](const char* message) noexcept { util::warn(message); },
      .parallel_for = parallel_for,
      .has_fast_matmul = has_fast_matmul,
      .matmul = service<drawbar_matmul, matmul>,
      .mix_rows = service<drawbar_row_mix, sparse::mix_rows>,
      .multiply_rows = service<drawbar_row_products, sparse::multiply_rows>,
      .qr = service<drawbar_qr, decompose_qr>,
      .symmetric_eigen = service<drawbar_eigen, decompose_symmetric>,
      .scratch = scratch,
      .fail = fail_tile,
  };
  return table;
}

}  // namespace drawbar::machine
