// The interconnect of the simulated NCCL: shared memory with a pipe for each pair of ranks. It is an anonymous file,
// which starts as zeros and is freed with its last user.
#pragma once

#include <nccl.h>

#include <array>
#include <atomic>
#include <cstddef>

namespace simulated_gpu {

constexpr size_t max_ranks = 8;

template <class T>
using ByRank = std::array<T, max_ranks>;

// A byte stream from one rank to another. It has no message boundaries, so ranks that disagree hang or get wrong data.
struct Pipe {
  // Both move what they can without waiting, and say how much that was.
  size_t write(const std::byte* data, size_t bytes);
  size_t read(std::byte* data, size_t bytes);

  std::atomic<bool> has_writer;
  std::atomic<bool> has_reader;
  std::atomic<size_t> written;
  std::atomic<size_t> consumed;
  std::array<std::byte, size_t{128} << 10U> ring;
};

struct Split {
  struct Request {
    int color;
    int key;
    size_t spare_clique;
  };
  ByRank<Request> requests;
  std::atomic<size_t> arrived;
};

enum class Collective : unsigned char { broadcast, all_reduce, reduce_scatter, all_gather };

// What the ranks of one communicator share.
struct Clique {
  ByRank<int> devices;
  std::atomic<size_t> arrived;
  std::atomic<size_t> left;
  std::array<std::atomic<size_t>, 4> connected;  // by Collective
  std::array<Split, 256> splits;
  ByRank<ByRank<Pipe>> pipes;  // by writer, then reader
};

struct Fabric {
  static bool make(ncclUniqueId& id);
  static Fabric* open(const ncclUniqueId& id);

  std::atomic<size_t> latest_clique;
  std::array<Clique, 1024> cliques;
};

}  // namespace simulated_gpu
