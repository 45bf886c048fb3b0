// Collectives on text, for what ranks tell each other outside the step.
#pragma once

#include "drawbar/process_group.hpp"

namespace drawbar::tensor {

// Returns the text of the group's rank 0 on all members.
std::string broadcast_text(const ProcessGroup& group, std::string text, const std::string& tag);

// All-gathers the members' texts.
std::vector<std::string> gather_texts(const ProcessGroup& group, std::string text, const std::string& tag);

// Returns the largest of the members' numbers.
int64_t largest_of(const ProcessGroup& group, int64_t number, const std::string& tag);

}  // namespace drawbar::tensor
