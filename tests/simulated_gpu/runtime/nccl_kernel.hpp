// The simulated NCCL's kernel: the sends and receives of one collective, run as one task on a stream.
#pragma once

#include <vector>

#include "nccl_communicator.hpp"

namespace simulated_gpu {

// A kernel's addresses are the host's views of device memory.
class Kernel {
 public:
  Kernel(Communicator& communicator, cudaStream_t stream) : communicator_(&communicator), stream_(stream) {}

  bool is_for(const Communicator& communicator, cudaStream_t stream) const {
    return &communicator == communicator_ && stream == stream_;
  }

  void send(size_t peer, std::byte* data, size_t bytes);
  void receive(size_t peer, std::byte* data, size_t bytes);
  void end_with(std::function<void()> work) { last_work_ = std::move(work); }

  // The first use of a collective, or of a direction between two ranks, is not enqueued until the peers make it too.
  void connect(Collective collective);
  void connect_transfers();

  // Leaves the communicator in progress until the kernel is on its stream.
  ncclResult_t launch() const;

 private:
  struct Transfer {
    Pipe* pipe;
    bool is_outgoing;
    std::byte* data;
    size_t bytes_left;
  };

  bool run();

  Communicator* communicator_;
  cudaStream_t stream_;
  std::vector<Transfer> transfers_;
  std::function<bool()> is_connected_;
  std::function<void()> last_work_ = [] {};
};

}  // namespace simulated_gpu
