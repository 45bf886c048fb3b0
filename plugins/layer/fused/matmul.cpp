#include "matmul.hpp"

#include <memory>

#include "rows.hpp"

namespace drawbar::fused {
namespace {

constexpr int64_t tile_elements = int64_t{1} << 20;

bool is_emulated(const drawbar_host& host, const Matmul& op) {
  return op.left.values.is_bf16 && host.has_fast_matmul({DRAWBAR_CPU, 0}, DRAWBAR_BF16) == 0;
}

Matrix as_stored(const Matrix& matrix) { return matrix.is_transposed ? matrix.transposed() : matrix; }

void copy_block(const Matrix& from, int64_t row, int64_t column, const Matrix& to) {
  for (int64_t i = 0; i < to.rows; ++i) copy_values(to.row(i), from.row(row + i).from(column), to.columns);
}

void matmul_at_once(const drawbar_host& host, const Matmul& op) {
#ifdef DRAWBAR_HAS_ONEDNN
  // The host's matmul is LibTorch's, which is MKL in fp32. On Intel CPUs MKL beats oneDNN at large sizes (by 13% of a
  // GPT-2 step on Emerald Rapids). On AMD CPUs it does so only without AVX-512 and for a right factor that is not
  // transposed, where oneDNN loses up to half its rate. oneDNN's sgemm is no way out: it may run its reference code.
  bool prefers_mkl = false;
#ifdef __x86_64__
  const int64_t size = op.out.rows * op.out.columns * op.left.columns;
  const bool is_slow_in_onednn = !__builtin_cpu_supports("avx512f") && !op.right.is_transposed && size >= 1 << 24;
  prefers_mkl = !op.left.values.is_bf16 && !op.out.values.is_bf16 && op.batch == 1 &&
                (is_slow_in_onednn || (__builtin_cpu_is("intel") && size >= 1 << 26));
#endif
  if (!prefers_mkl && !is_emulated(host, op)) return onednn_matmul(op);
#endif
  host_matmul(host, op);
}

}  // namespace

void matmul(const drawbar_host& host, const Matmul& op) {
  // Where bf16 is emulated, the operands are copied to fp32, which for a whole head would take hundreds of megabytes.
  const bool is_large = std::max(op.out.rows, op.right.rows) * op.out.columns > 4 * tile_elements;
  if (!is_emulated(host, op) || !is_large || op.batch > 1) return matmul_at_once(host, op);
  matmul_by_tiles(host, op, std::bind_front(copy_block, as_stored(op.right)));
}

void matmul_by_tiles(const drawbar_host& host, const Matmul& op, const ReadTile& read) {
  Matrix left = op.left;
  const bool widens = is_emulated(host, op);
  // NOLINTBEGIN(*-avoid-c-arrays): a vector would write zeros first
  const auto widened =
      std::make_unique_for_overwrite<float[]>(widens ? static_cast<size_t>(left.rows * left.columns) : 0);
  // A narrower tile would slow the matmul down.
  const int64_t width =
      std::min(op.out.columns, std::max<int64_t>(256, tile_elements / std::max(op.out.rows, left.columns) / 64 * 64));
  const auto memory = std::make_unique_for_overwrite<float[]>(static_cast<size_t>(width * left.columns));
  // NOLINTEND(*-avoid-c-arrays)
  if (widens) {
    const Matrix copy{as_row(widened.get()), as_stored(left).rows, as_stored(left).columns};
    copy_block(as_stored(left), 0, 0, copy);
    left = left.is_transposed ? copy.transposed() : copy;
  }
  // oneDNN has no bf16 result on such a CPU.
  const auto multiply = widens ? host_matmul : matmul_at_once;
  const Row values{as_row(memory.get()).data, left.values.is_bf16};
  for (int64_t first = 0; first < op.out.columns; first += width) {
    const int64_t count = std::min(width, op.out.columns - first);
    const bool is_of_rows = op.right.is_transposed;
    const Matrix tile = is_of_rows ? Matrix{values, count, left.columns} : Matrix{values, left.columns, count};
    parallel_for_tiles(host, tile.rows, [&](RowTile rows) {
      read(rows.first + (is_of_rows ? first : 0), is_of_rows ? 0 : first,
           tile.slice_rows(rows.first, rows.end - rows.first));
    });
    multiply(host, {op.out.transposed().slice_rows(first, count).transposed(), left,
                    is_of_rows ? tile.transposed() : tile, op.bias ? op.bias.from(first) : Row(), op.accumulate});
  }
}

}  // namespace drawbar::fused
