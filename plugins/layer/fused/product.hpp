#pragma once

#include <drawbar/abi/host.h>

#include "matrix.hpp"

namespace drawbar::fused {

// to = left * right + bias, summed in fp32. The factors have one type, and only they may be transposed.
struct Product {
  Matrix to;
  Matrix left;
  Matrix right;
  Row bias{};         // one value for each column, or none
  bool adds = false;  // to what `to` holds
  int64_t stack = 1;  // how many products there are
};

// By oneDNN, on the rank's threads.
void multiply(const Product& product);

// For one product of matrices without gaps between their rows, by oneDNN or the host, whichever is quicker.
void multiply_dense(const drawbar_host& host, const Product& product);

}  // namespace drawbar::fused
