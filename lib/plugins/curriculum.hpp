// The C++ wrapper of a curriculum plugin: the difficulty at a step.
#pragma once

#include <drawbar/abi/curriculum.h>

#include "host/instance.hpp"

namespace drawbar::plugins {

class Curriculum {
 public:
  Curriculum(host::Choice choice, int64_t lowest, int64_t highest)
      : instance_(std::move(choice)),
        table_(instance_.plugin().table<drawbar_curriculum>()),
        lowest_(lowest),
        highest_(highest) {}

  int64_t operator()(int64_t step) const {
    drawbar_lesson lesson{sizeof(drawbar_lesson), step, lowest_, highest_, lowest_};
    instance_.check(table_.difficulty(instance_.get(), &lesson));
    return lesson.difficulty;
  }

 private:
  host::Instance instance_;
  drawbar_curriculum table_;
  int64_t lowest_;
  int64_t highest_;
};

}  // namespace drawbar::plugins
