// Settings of the whole process that training depends on for its speed.
#pragma once

namespace drawbar::tensor {

// Divides the cores among the host's ranks, unless OMP_NUM_THREADS is set.
void share_cores();

// Keeps what is freed, since every step asks for the same blocks again and page faults are slow.
void keep_freed_memory();

}  // namespace drawbar::tensor
