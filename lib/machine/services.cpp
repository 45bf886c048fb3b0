#include "machine/services.hpp"

#include <ATen/Parallel.h>

#include <drawbar/sdk/plugin.hpp>

#include "drawbar/util/log.hpp"
#include "host/plugin.hpp"
#include "machine/cpu_features.hpp"
#include "sparse/rows.hpp"
#include "tensor/buffer.hpp"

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

drawbar_status matmul(const drawbar_matmul* given) noexcept {
  return sdk::guarded([&] {
    const auto product = host::read_sized<drawbar_matmul>(given);
    const auto matrix = [](const drawbar_buffer& buffer, int64_t rows, int64_t columns, int32_t is_transposed) {
      const at::Tensor flat = tensor::view_of(buffer);
      return is_transposed != 0 ? flat.view({columns, rows}).t() : flat.view({rows, columns});
    };
    matrix(product.c, product.rows, product.columns, 0)
        .addmm_(matrix(product.a, product.rows, product.inner, product.a_is_transposed),
                matrix(product.b, product.inner, product.columns, product.b_is_transposed), product.beta,
                product.alpha);
  });
}

}  // namespace

const drawbar_host& services() {
  static constexpr drawbar_host table{
      .struct_size = sizeof(drawbar_host),
      .warn = [](const char* message) noexcept { util::warn(message); },
      .parallel_for = parallel_for,
      .has_fast_matmul = has_fast_matmul,
      .matmul = matmul,
      .mix_rows =
          [](const drawbar_row_mix* mix) noexcept {
            return sdk::guarded([&] { sparse::mix_rows(host::read_sized<drawbar_row_mix>(mix)); });
          },
      .multiply_rows =
          [](const drawbar_row_products* request) noexcept {
            return sdk::guarded([&] { sparse::multiply_rows(host::read_sized<drawbar_row_products>(request)); });
          },
  };
  return table;
}

}  // namespace drawbar::machine
