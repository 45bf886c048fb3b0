// MPI's process-wide state: starting and finalizing it, and telling the other ranks that this one has left.
#pragma once

#include <drawbar/abi/communication.h>
#include <mpi.h>

#include "communication/common/waiting.hpp"

namespace drawbar::communication {

// Messages of this tag say that a rank has left. Groups have the higher ones.
constexpr int exit_tag = 0;

void check_mpi(int code);

// Starts MPI unless the program has, and returns a new communicator of all ranks. Throws if MPI's rank or size differs
// from the launcher's.
MPI_Comm join_mpi(const drawbar_world& world, Seconds timeout);

void leave_mpi(MPI_Comm world) noexcept;
bool has_left(MPI_Comm world, int rank);
bool is_mpi_running();

}  // namespace drawbar::communication
