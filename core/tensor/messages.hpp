// Collectives on text, for what ranks tell each other outside the step.
#pragma once

#include "drawbar/process_group.hpp"

namespace drawbar::tensor {

// The first member's text.
std::string broadcast_text(const ProcessGroup& group, std::string text, const std::string& tag);

// Every member's text.
std::vector<std::string> gather_texts(const ProcessGroup& group, std::string text, const std::string& tag);

// The largest of the members' numbers.
int64_t largest_of(const ProcessGroup& group, int64_t number, const std::string& tag);

}  // namespace drawbar::tensor
