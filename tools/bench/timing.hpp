// Times a piece of work, and prints the figure for bench.py to read.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <iostream>
#include <string>
#include <vector>

#include "drawbar/world.hpp"

namespace drawbar::bench {

// Returns the median time of `work`, after 2 warm-up calls. `prepare` runs before each call, and is not timed.
inline double median_seconds(
    const std::function<void()>& work, const std::function<void()>& prepare = [] {}, int calls = 11) {
  std::vector<double> times;
  for (int repeat = -2; repeat < calls; ++repeat) {
    prepare();
    const auto began = std::chrono::steady_clock::now();
    work();
    if (repeat >= 0) times.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count());
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

// Prints a result in the form that this folder's scripts parse.
inline void report(const std::string& name, double value) {
  if (rank() == 0) std::cout << "RESULT " << name << ": " << value << '\n' << std::flush;
}

}  // namespace drawbar::bench
