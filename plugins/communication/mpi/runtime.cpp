#include "runtime.hpp"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <map>
#include <ranges>
#include <thread>
#include <utility>

namespace drawbar::communication {
namespace {

// Maps each communicator that this rank has joined to whether it has left it. The map is never freed, since the exit
// handler needs it.
std::map<MPI_Comm, bool>& worlds() {
  static auto* const all = new std::map<MPI_Comm, bool>();
  return *all;
}

template <class Visit>
void for_each_peer(MPI_Comm world, const Visit& visit) {
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(world, &rank);
  MPI_Comm_size(world, &size);
  for (int peer = 0; peer < size; ++peer) {
    if (peer != rank) visit(peer);
  }
}

// MPI_Finalize waits for all ranks, so a rank that fails exits without it. The launcher then ends the others.
void finalize(int status, void* /*nothing*/) {
  if (status != 0 || !is_mpi_running()) return;
  for (const MPI_Comm world : std::views::keys(worlds())) leave_mpi(world);
  for (const MPI_Comm world : std::views::keys(worlds()))
    for_each_peer(world, [&](int peer) { MPI_Recv(nullptr, 0, MPI_BYTE, peer, exit_tag, world, MPI_STATUS_IGNORE); });
  MPI_Finalize();
}

// MPICH removes its file only in MPI_Finalize, so a killed run would leave it. All ranks have it open by now.
void unlink_shared_memory() {
  std::ifstream mappings("/proc/self/maps");
  for (std::string line; std::getline(mappings, line);) {
    if (const size_t path = line.find("/dev/shm/mpich_"); path != std::string::npos) unlink(&line[path]);
  }
}

// Exits the process at the timeout, since `work` is an MPI call that waits for all ranks and cannot be interrupted.
template <class Work>
void run_or_exit(const drawbar_world& world, Seconds timeout, const Work& work) {
  const std::jthread watchdog([&](const std::stop_token& done) {
    SuspensionDetector suspension;
    for (const auto began = Clock::now(); !done.stop_requested();
         std::this_thread::sleep_for(std::chrono::milliseconds(2))) {
      if (const auto now = Clock::now(); now - suspension.running_since(began, now) <= timeout) continue;
      std::fprintf(stderr, "error: rank %d waited for the others to start MPI until the timeout\n", world.rank);
      _exit(1);
    }
  });
  work();
}

}  // namespace

void check_mpi(int code) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  throw sdk::Error(text.data());
}

bool is_mpi_running() {
  int has_started = 0;
  int has_ended = 0;
  MPI_Initialized(&has_started);
  MPI_Finalized(&has_ended);
  return has_started != 0 && has_ended == 0;
}

MPI_Comm join_mpi(const drawbar_world& world, Seconds timeout) {
  MPI_Comm joined = MPI_COMM_NULL;
  run_or_exit(world, timeout, [&] {
    if (!is_mpi_running()) {
      int provided = 0;
      check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided));
      on_exit(finalize, nullptr);
    }
    check_mpi(MPI_Comm_dup(MPI_COMM_WORLD, &joined));
    unlink_shared_memory();
    int rank = 0;
    int size = 0;
    check_mpi(MPI_Comm_rank(MPI_COMM_WORLD, &rank));
    check_mpi(MPI_Comm_size(MPI_COMM_WORLD, &size));
    sdk::require(
        rank == world.rank && size == world.size,
        "MPI says rank " + std::to_string(rank) + " of " + std::to_string(size) + ", but the launcher says " +
            std::to_string(world.rank) + " of " + std::to_string(world.size) +
            "; start the ranks with the mpiexec of the MPI that Drawbar was built with, or with srun --mpi=pmi2");
  });
  check_mpi(MPI_Comm_set_errhandler(joined, MPI_ERRORS_RETURN));
  worlds()[joined] = false;
  return joined;
}

void leave_mpi(MPI_Comm world) noexcept {
  if (!is_mpi_running() || std::exchange(worlds()[world], true)) return;
  for_each_peer(world, [&](int peer) {
    MPI_Request request = MPI_REQUEST_NULL;
    if (MPI_Isend(nullptr, 0, MPI_BYTE, peer, exit_tag, world, &request) == MPI_SUCCESS) MPI_Request_free(&request);
  });
}

bool has_left(MPI_Comm world, int rank) {
  int has_message = 0;
  check_mpi(MPI_Iprobe(rank, exit_tag, world, &has_message, MPI_STATUS_IGNORE));
  return has_message != 0;
}

}  // namespace drawbar::communication
