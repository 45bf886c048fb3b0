// The matmul of a `fused` that is built without oneDNN, as a wheel's is.
#include <ATen/ops/randn.h>

#include "../../plugins/layer/fused/matmul.hpp"
#include "machine/services.hpp"
#include "support/check.hpp"

namespace drawbar::test::host_matmul_test {
namespace {

fused::Row row_of(const at::Tensor& values) {
  return {static_cast<std::byte*>(values.data_ptr()), values.scalar_type() == at::kBFloat16};
}

fused::Matrix matrix_of(const at::Tensor& batch) {
  const bool is_transposed = batch.stride(2) != 1;
  return {row_of(batch), batch.size(1),  batch.size(2), batch.stride(is_transposed ? 2 : 1),
          is_transposed, batch.stride(0)};
}

TEST_CASE("host_matmul handles every layout and mix of dtypes, with a bias and with accumulation") {
  for (int choices = 0; choices < 3 * 3 * 8; ++choices) {
    CAPTURE(choices);
    const int types = choices % 3;       // how many of the factors and the result are bf16
    const int addend = choices / 3 % 3;  // nothing, a bias, or the result's own values
    const int layout = choices / 9;
    const auto batch = [&](int64_t rows, int64_t columns, bool is_bf16, bool is_transposed) {
      const int64_t gap = (layout & 1) != 0 ? 2 : 0;
      const auto type = is_bf16 ? at::kBFloat16 : at::kFloat;
      if (is_transposed) return at::randn({2, columns, rows + gap}, type).narrow(2, 0, rows).mT();
      return at::randn({2, rows, columns + gap}, type).narrow(2, 0, columns);
    };
    const at::Tensor left = batch(5, 7, types > 0, (layout & 2) != 0);
    const at::Tensor right = batch(7, 3, types > 0, (layout & 4) != 0);
    const at::Tensor out = batch(5, 3, types > 1, false);
    const at::Tensor bias = at::randn({3}, left.options());
    at::Tensor expected = left.to(at::kDouble).matmul(right.to(at::kDouble));
    if (addend > 0) expected += addend == 1 ? bias : out;

    fused::host_matmul(machine::services(), {matrix_of(out), matrix_of(left), matrix_of(right),
                                             addend == 1 ? row_of(bias) : fused::Row(), addend == 2, 2});
    CHECK(out.to(at::kDouble).allclose(expected, types > 1 ? 0x1p-8 : 1e-5, 1e-5));
  }
}

}  // namespace
}  // namespace drawbar::test::host_matmul_test
