#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

namespace drawbar {

// Both maps are keyed by the curriculum's name: the "curriculum_type" of "curriculum_learning", or a metric of
// "data_efficiency".
using Difficulties = std::map<std::string, int64_t>;

// A custom schedule maps the step, counted from 1, to a difficulty. It must depend on nothing else.
using CustomSchedules = std::map<std::string, std::function<int64_t(int64_t step)>>;

}  // namespace drawbar
