// Collectives on text, for what ranks tell each other outside the step.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "drawbar/process_group.hpp"

namespace drawbar::tensor {

// The first member's text.
std::string broadcast_text(const ProcessGroup& group, std::string text, const std::string& tag);

// Every member's text.
std::vector<std::string> gather_texts(const ProcessGroup& group, std::string text, const std::string& tag);

// Runs `work` on every member, and returns what each gave. If it throws on any, it throws on all.
std::vector<std::string> together(const ProcessGroup& group, const std::string& tag,
                                  const std::function<std::string()>& work);

// Throws InputError on a member whose JSON object is not the first one's. `what` names them, as "configs".
void refuse_differences(const ProcessGroup& group, const nlohmann::json& own, const std::string& what);

// The largest of the members' numbers.
int64_t largest_of(const ProcessGroup& group, int64_t number, const std::string& tag);

}  // namespace drawbar::tensor
