// Tensors as rows of their last dimension, and work on them that is shared out over the threads.
#pragma once

#include <drawbar/sdk/layer.hpp>

#include "matrix.hpp"

namespace drawbar::fused {

// Refuses a tensor that is empty, or not fp32 or bf16 in host memory.
Matrix rows_of(sdk::Tensor tensor);

// `length` values, or none if the tensor is absent.
Row optional_row(sdk::Tensor tensor, int64_t length);

sdk::Tensor make_same(const sdk::Call& call, sdk::Tensor model);
sdk::Tensor make_floats(const sdk::Call& call, const std::vector<int64_t>& shape);

// Rows are worked on in bands of a fixed height, so sums over them do not depend on the number of threads.
constexpr int64_t band_height = 32;
constexpr int64_t bands_in(int64_t rows) { return (rows + band_height - 1) / band_height; }

struct Band {
  int64_t first;
  int64_t end;
};

template <class Visit>
void for_each_band(const drawbar_host& host, int64_t rows, const Visit& visit) {
  sdk::parallel_for(host, static_cast<size_t>(bands_in(rows)), [&](size_t band) {
    const int64_t first = static_cast<int64_t>(band) * band_height;
    visit(Band{first, std::min(rows, first + band_height)});
  });
}

// Rounds if the types differ.
void copy_values(Row to, Row from, int64_t count);
void add_rows(Row to, const Matrix& from, Band band);

// The gradient of an input that has one value for each column: the sum of what each row adds.
class ColumnSums {
 public:
  ColumnSums(const sdk::Call& call, int64_t input, int64_t rows);

  // What the rows of `band` add to. None if that gradient is not needed.
  Row of(Band band) const { return bands_.row(band.first / band_height); }
  void give() const;

 private:
  sdk::Call call_;
  int64_t input_;
  Matrix bands_;
};

}  // namespace drawbar::fused
