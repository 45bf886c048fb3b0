#include "machine/linear_algebra.hpp"

#include <ATen/ops/linalg_eigh.h>
#include <ATen/ops/linalg_qr.h>

#include "drawbar/error.hpp"
#include "tensor/buffer.hpp"

namespace drawbar::machine {
namespace {

at::Tensor shaped(const drawbar_buffer& buffer, at::IntArrayRef shape, const std::string& name) {
  if (buffer.count != c10::multiply_integers(shape)) {
    throw Error(name + " has " + std::to_string(buffer.count) + " elements, but its shape has " +
                std::to_string(c10::multiply_integers(shape)) + "; set its count");
  }
  return tensor::view_of(buffer).view(shape);
}

// LAPACK may return anything for an inf or a NaN, or loop for long.
at::Tensor matrix_to_decompose(const drawbar_buffer& buffer, at::IntArrayRef shape, const std::string& function) {
  if (buffer.type != DRAWBAR_FP32 && buffer.type != DRAWBAR_FP64) throw Error(function + " takes only fp32 and fp64");
  at::Tensor matrix = shaped(buffer, shape, function + "'s a");
  if (!matrix.isfinite().all().item<bool>()) throw Error(function + " got a matrix with an inf or a NaN");
  return matrix;
}

void write_result(const drawbar_buffer& buffer, const at::Tensor& result, const std::string& name) {
  if (buffer.data != nullptr) shaped(buffer, result.sizes(), name).copy_(result);
}

}  // namespace

void matmul(const drawbar_matmul& product) {
  const auto matrix = [](const drawbar_buffer& buffer, int64_t rows, int64_t columns, int32_t is_transposed) {
    const at::Tensor flat = tensor::view_of(buffer);
    return is_transposed != 0 ? flat.view({columns, rows}).t() : flat.view({rows, columns});
  };
  matrix(product.c, product.rows, product.columns, 0)
      .addmm_(matrix(product.a, product.rows, product.inner, product.a_is_transposed),
              matrix(product.b, product.inner, product.columns, product.b_is_transposed), product.beta, product.alpha);
}

void decompose_qr(const drawbar_qr& request) {
  const auto [q, r] = at::linalg_qr(matrix_to_decompose(request.a, {request.rows, request.columns}, "qr"));
  // LAPACK leaves the signs of the diagonal open. Fixing them makes the result unique for a matrix of full rank.
  const at::Tensor signs = r.diagonal().lt(0).to(r.scalar_type()).mul(-2).add(1);
  write_result(request.q, q.mul_(signs), "qr's q");
  write_result(request.r, r.mul_(signs.unsqueeze(1)), "qr's r");
}

void decompose_symmetric(const drawbar_eigen& request) {
  const auto [values, vectors] =
      at::linalg_eigh(matrix_to_decompose(request.a, {request.size, request.size}, "symmetric_eigen"));
  write_result(request.vectors, vectors.flip(1), "symmetric_eigen's vectors");
  write_result(request.values, values.flip(0), "symmetric_eigen's values");
}

}  // namespace drawbar::machine
