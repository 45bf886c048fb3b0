#include "sparse/rows.hpp"

#include <ATen/Parallel.h>
#include <ATen/ops/tensor.h>

#include "drawbar/error.hpp"
#include "host/precision.hpp"
#include "simd/grouping.hpp"
#include "simd/simd.hpp"
#include "sparse/device_rows.hpp"
#include "tensor/buffer.hpp"
#include "tensor/device.hpp"

namespace drawbar::sparse {
namespace {

constexpr int64_t elements_for_a_thread = 32768;

// Scattered rows are prefetched this many rows before they are needed.
constexpr int64_t rows_ahead = 8;

// A checked matrix. Its rows can be read only if it is in host memory.
class Matrix {
 public:
  Matrix(const drawbar_matrix& matrix, int64_t width)
      : matrix_(matrix), bytes_(drawbar_type_bytes(matrix.buffer.type)) {
    const bool fits =
        matrix.rows == 0 || width == 0 || ((matrix.rows - 1) * matrix.stride) + width <= matrix.buffer.count;
    if (matrix.width != width || matrix.stride < width || !fits || host::type_name(matrix.buffer.type).empty())
      throw Error("matrices of rows must have one width, lie within their buffers, and be fp32, bf16 or fp16");
  }

  bool is_on_host() const { return matrix_.buffer.device.type == DRAWBAR_CPU; }

  drawbar_buffer row(int64_t number) const {
    if (number < 0 || number >= matrix_.rows)
      throw Error("there is no row " + std::to_string(number) + " among " + std::to_string(matrix_.rows));
    return drawbar_subrange(matrix_.buffer, number * matrix_.stride, matrix_.width);
  }

  // Returns the row in fp32. A 16-bit row is converted into `scratch`.
  const float* floats(int64_t number, std::vector<float>& scratch) const {
    if (matrix_.buffer.type == DRAWBAR_FP32) return static_cast<const float*>(row(number).data);
    simd::widen(row(number), 1, scratch.data());
    return scratch.data();
  }

  void prefetch(int64_t number) const {
    constexpr int64_t line = 64;
    const auto* start = static_cast<const char*>(row(number).data);
    for (int64_t at = 0; at < std::min(matrix_.width * bytes_, 8 * line); at += line) __builtin_prefetch(start + at);
  }

 private:
  drawbar_matrix matrix_;
  int64_t bytes_;
};

void copy_row(const Matrix& from, int64_t number, const drawbar_buffer& to, std::vector<float>& scratch) {
  if (const drawbar_buffer source = from.row(number); source.type == to.type) {
    std::memcpy(to.data, source.data, static_cast<size_t>(to.count * drawbar_type_bytes(to.type)));
  } else {
    simd::narrow(from.floats(number, scratch), to);
  }
}

template <class Work>
void parallel_rows(int64_t rows, int64_t width, const Work& work) {
  if (width > 0) at::parallel_for(0, rows, 1 + (elements_for_a_thread / width), work);
}

drawbar_matrix matrix_of(const at::Tensor& tensor) {
  return {tensor::buffer_of(tensor), tensor.size(0), tensor.size(1), tensor.size(1)};
}

}  // namespace

void mix_rows(const drawbar_row_mix& mix) {
  const int64_t width = mix.to.width;
  const Matrix to(mix.to, width);
  const Matrix from(mix.from, width);
  if (!to.is_on_host() || !from.is_on_host()) return mix_rows_on_device(mix);
  const auto start_of = [&](int64_t row) { return mix.starts != nullptr ? mix.starts[row] : row; };
  const auto source_of = [&](int64_t term) { return mix.sources != nullptr ? mix.sources[term] : term; };
  parallel_rows(mix.to.rows, width, [&](int64_t first, int64_t end) {
    std::vector<float> scratch(static_cast<size_t>(width));
    std::vector<float> sums(scratch.size());
    const auto next_source = [&, last = start_of(end) - 1](int64_t term) {
      from.prefetch(source_of(std::min(term + rows_ahead, last)));
      return source_of(term);
    };
    for (int64_t row = first; row < end; ++row) {
      if (start_of(row + 1) == start_of(row) + 1 && mix.weights == nullptr) {
        copy_row(from, next_source(start_of(row)), to.row(row), scratch);
        continue;
      }
      std::ranges::fill(sums, 0);
      for (int64_t term = start_of(row); term < start_of(row + 1); ++term) {
        const float weight = mix.weights != nullptr ? mix.weights[term] : 1;
        simd::vectorized([=, sum = sums.data(), values = from.floats(next_source(term), scratch)] {
#pragma omp simd
          for (int64_t i = 0; i < width; ++i) sum[i] += weight * values[i];
        });
      }
      simd::narrow(sums.data(), to.row(row));
    }
  });
}

void multiply_rows(const drawbar_row_products& request) {
  const int64_t width = request.a.width;
  const Matrix a(request.a, width);
  const Matrix b(request.b, width);
  if (!a.is_on_host() || !b.is_on_host()) return multiply_rows_on_device(request);
  std::fill_n(request.products, request.count, 0);
  parallel_rows(request.count, width, [&](int64_t first, int64_t end) {
    std::vector<float> a_scratch(static_cast<size_t>(width));
    std::vector<float> b_scratch(a_scratch.size());
    for (int64_t j = first; j < end; ++j) {
      request.products[j] =
          simd::dot(a.floats(request.a_rows[j], a_scratch), b.floats(request.b_rows[j], b_scratch), a_scratch.size());
    }
  });
}

Rows merged(const Rows& rows, const std::function<at::Tensor(int64_t count)>& make) {
  const simd::Grouping groups =
      simd::group_by_key({rows.numbers.const_data_ptr<int64_t>(), static_cast<size_t>(rows.numbers.numel())});
  const at::Tensor sums = make(std::ssize(groups.keys));
  mix_rows({sizeof(drawbar_row_mix), matrix_of(sums), matrix_of(rows.values), groups.starts.data(),
            groups.places.data(), nullptr});
  return {at::tensor(groups.keys, at::kLong), sums};
}

void read_rows(const at::Tensor& matrix, const Rows& rows) {
  mix_rows({sizeof(drawbar_row_mix), matrix_of(rows.values), matrix_of(matrix), nullptr,
            rows.numbers.const_data_ptr<int64_t>(), nullptr});
}

void write_rows(const at::Tensor& matrix, const Rows& rows) {
  if (!matrix.is_cpu())
    return void(matrix.index_copy_(0, tensor::upload(rows.numbers, matrix.device()), rows.values.to(matrix.options())));
  const Matrix to(matrix_of(matrix), matrix.size(1));
  const Matrix from(matrix_of(rows.values), matrix.size(1));
  const auto* numbers = rows.numbers.const_data_ptr<int64_t>();
  parallel_rows(rows.numbers.numel(), matrix.size(1), [&](int64_t first, int64_t end) {
    std::vector<float> scratch(static_cast<size_t>(matrix.size(1)));
    for (int64_t i = first; i < end; ++i) {
      to.prefetch(numbers[std::min(i + rows_ahead, end - 1)]);
      copy_row(from, i, to.row(numbers[i]), scratch);
    }
  });
}

}  // namespace drawbar::sparse
