// The Newton-Schulz iteration with which Muon orthogonalizes a matrix's update.
#pragma once

#include <drawbar/abi/host.h>

#include <span>

namespace drawbar::optimizer {

// Brings the singular values of a row-major matrix close to 1, with five steps of a quintic whose matrix products
// run in `type`.
void orthogonalize(const drawbar_host& host, std::span<float> matrix, int64_t rows, drawbar_type type);

}  // namespace drawbar::optimizer
