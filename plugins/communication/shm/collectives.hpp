#pragma once

#include "group.hpp"

namespace drawbar::communication {

// The rounds of one collective. Both arguments outlive the task.
Task run_collective(Group& group, const Request& request);

}  // namespace drawbar::communication
