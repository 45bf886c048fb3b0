// The host's QR and symmetric eigenvectors, held to their definitions.
#include <ATen/ops/eye.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>

#include "machine/services.hpp"
#include "support/check.hpp"
#include "tensor/buffer.hpp"

namespace drawbar::test::decomposition_test {
namespace {

drawbar_buffer flat(const at::Tensor& values) { return tensor::buffer_of(values.view(-1)); }

bool is_near(const at::Tensor& actual, const at::Tensor& expected) {
  return actual.sub(expected).abs().max().item<double>() < (actual.scalar_type() == at::kFloat ? 1e-4 : 1e-12);
}

TEST_CASE("qr gives orthonormal columns and a triangle with a positive diagonal, whose product is the matrix") {
  for (const at::ScalarType type : {at::kFloat, at::kDouble}) {
    for (const auto& [rows, columns] : {std::pair<int64_t, int64_t>{9, 4}, {4, 9}, {6, 6}, {1, 1}}) {
      const int64_t rank = std::min(rows, columns);
      const at::Tensor a = at::randn({rows, columns}, type);
      const at::Tensor q = at::zeros({rows, rank}, type);
      const at::Tensor r = at::zeros({rank, columns}, type);
      const drawbar_qr request{sizeof(drawbar_qr), flat(a), flat(q), flat(r), rows, columns};
      REQUIRE(machine::services().qr(&request).code == DRAWBAR_SUCCESS);
      CHECK(is_near(q.mm(r), a));
      CHECK(is_near(q.t().mm(q), at::eye(rank, type)));
      CHECK(r.equal(r.triu()));
      CHECK(r.diagonal().min().item<double>() > 0);
    }
  }
}

TEST_CASE("symmetric_eigen gives the eigenvectors as columns, the largest value's first, also in place") {
  for (const at::ScalarType type : {at::kFloat, at::kDouble}) {
    const at::Tensor half = at::randn({7, 7}, type);
    const at::Tensor a = half.add(half.t());
    const at::Tensor vectors = a.tril();
    const at::Tensor values = at::zeros({7}, type);
    const drawbar_eigen request{sizeof(drawbar_eigen), flat(vectors), flat(vectors), flat(values), 7};
    REQUIRE(machine::services().symmetric_eigen(&request).code == DRAWBAR_SUCCESS);
    CHECK(is_near(a.mm(vectors), vectors.mul(values)));
    CHECK(is_near(vectors.t().mm(vectors), at::eye(7, type)));
    CHECK(values.diff().max().item<double>() < 0);
  }
}

TEST_CASE("a decomposition refuses a buffer of the wrong size or type, and says which") {
  const at::Tensor a = at::randn({3, 3});
  const auto refusal = [](const drawbar_qr& request) { return std::string(machine::services().qr(&request).message); };
  CHECK(refusal({sizeof(drawbar_qr), flat(a), flat(a[0]), {}, 3, 3}) ==
        has("qr's q has 3 elements, but its shape has 9"));
  CHECK(refusal({sizeof(drawbar_qr), flat(a), flat(a), {}, 3, 2}) == has("qr's a has 9 elements"));
  const at::Tensor halves = a.to(at::kBFloat16);
  CHECK(refusal({sizeof(drawbar_qr), flat(halves), flat(halves), {}, 3, 3}) == has("only fp32 and fp64"));
}

}  // namespace
}  // namespace drawbar::test::decomposition_test
