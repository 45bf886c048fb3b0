#include "newton_schulz.hpp"

#include <cmath>
#include <cstddef>
#include <drawbar/sdk/plugin.hpp>
#include <vector>

#include "simd/simd.hpp"

namespace drawbar::optimizer {
namespace {

constexpr int iterations = 5;
constexpr float linear_term = 3.4445F;
constexpr float cubic_term = -4.7750F;
constexpr float quintic_term = 2.0315F;
constexpr double norm_eps = 1e-7;

struct Matrix {
  Matrix(int64_t row_count, int64_t column_count, drawbar_type element_type)
      : rows(row_count),
        columns(column_count),
        type(element_type),
        bytes(static_cast<size_t>(rows * columns * drawbar_type_bytes(type))) {}

  drawbar_buffer buffer() { return {bytes.data(), rows * columns, type, {DRAWBAR_CPU, 0}}; }

  int64_t rows;
  int64_t columns;
  drawbar_type type;
  std::vector<std::byte> bytes;
};

enum class Transposed : uint8_t { neither, left, right };

// out = alpha * left * right + beta * out
void multiply(const drawbar_host& host, Matrix& left, Matrix& right, Transposed transposed, float alpha, float beta,
              Matrix& out) {
  const bool flips_left = transposed == Transposed::left;
  const drawbar_matmul product{sizeof(drawbar_matmul),
                               left.buffer(),
                               right.buffer(),
                               out.buffer(),
                               out.rows,
                               out.columns,
                               flips_left ? left.rows : left.columns,
                               flips_left ? 1 : 0,
                               transposed == Transposed::right ? 1 : 0,
                               alpha,
                               beta};
  sdk::check(host.matmul(&product));
}

}  // namespace

void orthogonalize(const drawbar_host& host, std::span<float> matrix, int64_t rows, drawbar_type type) {
  const drawbar_buffer given{matrix.data(), std::ssize(matrix), DRAWBAR_FP32, {DRAWBAR_CPU, 0}};
  const auto scale = static_cast<float>(1 / (std::sqrt(simd::sum_of_squares(given)) + norm_eps));
  for (float& value : matrix) value *= scale;
  Matrix x(rows, given.count / rows, type);
  simd::narrow(matrix.data(), x.buffer());

  // The Gram matrix is taken on the shorter side.
  const bool is_tall = x.rows > x.columns;
  const int64_t side = std::min(x.rows, x.columns);
  Matrix gram(side, side, type);
  Matrix polynomial = gram;
  Matrix next = x;
  for (int iteration = 0; iteration < iterations; ++iteration) {
    multiply(host, x, x, is_tall ? Transposed::left : Transposed::right, 1, 0, gram);
    polynomial = gram;
    multiply(host, gram, gram, Transposed::neither, quintic_term, cubic_term, polynomial);
    multiply(host, is_tall ? x : polynomial, is_tall ? polynomial : x, Transposed::neither, 1, linear_term, next);
    x = next;
  }
  simd::widen(x.buffer(), 1, matrix.data());
}

}  // namespace drawbar::optimizer
