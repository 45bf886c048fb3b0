#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

namespace drawbar {

// Both are by the curriculum's name: the "curriculum_type" of "curriculum_learning", or a metric of "data_efficiency".
using Difficulties = std::map<std::string, int64_t>;

// A difficulty from the step, which counts from 1. It must depend on nothing else.
using CustomSchedules = std::map<std::string, std::function<int64_t(int64_t step)>>;

}  // namespace drawbar
