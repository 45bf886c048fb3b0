// Runs collectives on buffers through a communication plugin. ProcessGroup does the same for tensors.
#pragma once

#include <drawbar/abi/communication.h>

#include <functional>
#include <map>
#include <span>

#include "host/instance.hpp"

namespace drawbar::tensor {

// A group of ranks in an instance of a communication plugin. Copies share the group and the instance.
class Communicator {
 public:
  // Joins all ranks of `world`.
  Communicator(host::Instance transport, const drawbar_world& world);

  int rank() const { return rank_; }
  int size() const { return size_; }

  // All members call this. Each passes the ascending ranks of its new group, which include its own.
  Communicator split(std::span<const int32_t> members) const;

  // Returns a new group of the same ranks, whose collectives make progress independently of this one's.
  Communicator duplicate() const;

  // Buffers on a GPU are ordered with its current stream, and copied for a transport that does not take them.
  drawbar_ticket start(drawbar_collective collective) const;
  bool test(drawbar_ticket ticket) const;
  void wait(drawbar_ticket ticket) const;
  void run(const drawbar_collective& collective) const { wait(start(collective)); }

  // Allocates memory that the transport moves faster than other memory. Returns null if it has no such memory.
  std::shared_ptr<void> allocate(drawbar_type type, int64_t count, drawbar_device device) const;

 private:
  using Staged = std::map<drawbar_ticket, std::function<void()>>;

  void finish(drawbar_ticket ticket) const;

  host::Instance instance_;
  std::shared_ptr<Staged> staged_ = std::make_shared<Staged>();
  drawbar_communication table_;
  drawbar_group* group_ = nullptr;
  int rank_;
  int size_;
};

// Copies a collective that a plugin passed, whose struct may be that of an older ABI.
drawbar_collective read_collective(const drawbar_collective* given);

// Runs a collective in a group of one rank, where it is at most a copy.
void run_alone(const drawbar_collective& collective);

drawbar_collective collective(int32_t kind, const char* tag, drawbar_buffer send = {}, drawbar_buffer receive = {});

}  // namespace drawbar::tensor

namespace drawbar::detail {

// A ProcessGroup holds its Communicator under this name, so that its installed header names no private namespace.
struct GroupHandle : tensor::Communicator {
  GroupHandle(Communicator communicator) : Communicator(std::move(communicator)) {}
};

}  // namespace drawbar::detail
