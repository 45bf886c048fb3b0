// The algorithms of the collectives over shared memory.
#pragma once

#include "group.hpp"

namespace drawbar::communication {

// A coroutine that suspends after each round. Both arguments must outlive it.
Task run_collective(Group& group, const Request& request);

}  // namespace drawbar::communication
