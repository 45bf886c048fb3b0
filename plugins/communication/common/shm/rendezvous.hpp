// The rendezvous of the ranks of one host, which leaves them all with the same shared-memory file.
#pragma once

#include <drawbar/abi/communication.h>

#include "posix.hpp"

namespace drawbar::communication {

// Rank 0 makes an anonymous memory file and hands it to the others over an abstract Unix socket, after checking
// that they run as the same user. Neither has a path, so nothing is left behind, however the ranks end.
File share_memory_file(const drawbar_world& world, Seconds timeout);

}  // namespace drawbar::communication
