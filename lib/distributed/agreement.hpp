// Keeps the ranks in step when work outside a collective, such as writing a file, can fail on only some of them.
#pragma once

#include <functional>

#include "drawbar/process_group.hpp"

namespace drawbar::distributed {

// Runs `work` on every member, and returns what each gave. If it throws on any, it throws on all.
std::vector<std::string> run_and_gather(const ProcessGroup& group, const std::string& tag,
                                        const std::function<std::string()>& work);

// Runs `work` on the first member only. All members get its result, or its exception.
std::string run_on_first(const ProcessGroup& group, const std::string& tag, const std::function<std::string()>& work);

}  // namespace drawbar::distributed
