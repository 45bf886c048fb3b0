// Small models, losses and configs whose right results are known.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>
#include <vector>

#include "drawbar/engine.hpp"

namespace drawbar::test {

// The number of ZeRO stages, which count from 0.
constexpr int stage_count = 4;

// Normal values that depend on the seed alone.
at::Tensor noise(at::IntArrayRef shape, int64_t seed);

// Multiples of 1/8 up to 1, so that their sums are exact in every precision.
at::Tensor summable(at::IntArrayRef shape, int64_t seed);

// Parameters "p0", "p1", ... of these shapes, the same at every call.
NamedTensors make_parameters(const std::vector<std::vector<int64_t>>& shapes);

// A loss whose gradient for parameter i is exactly gradient_of(i).
at::Tensor loss_with_gradients(const NamedTensors& model, const std::function<at::Tensor(size_t)>& gradient_of);

// Returns the heap memory that is allocated and not yet freed.
double heap_megabytes();

double largest_difference(const at::Tensor& a, const at::Tensor& b);

// Returns a config with a batch of one sample at that stage, plus the JSON members in `more`, which may override
// neither. At stage 3, every parameter of a unit is sharded, however small.
Config config_with(int stage, const std::string& more);

std::string safetensors_bytes(const std::map<std::string, at::Tensor>& fp32_tensors);

}  // namespace drawbar::test
