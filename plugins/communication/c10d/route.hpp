// Runs a group's collectives on host memory, blocking, so that each byte crosses between hosts once. The members on one
// host first combine their data in shared memory, and each then deals with its counterparts on the other hosts.
#pragma once

#include "backend.hpp"
#include "communication/common/shm/transport.hpp"

namespace drawbar::communication {

// Where a group's members are.
struct Placement {
  std::string key;
  int rank;
  std::vector<int> members;  // as global ranks
  std::vector<int> hosts;    // a number for each member's host; empty if all go through Gloo
  std::optional<double> timeout_s;
};

class Route {
 public:
  // All members call.
  explicit Route(Placement placement);

  int global_rank(size_t member) const { return place_.members[member]; }
  int global_rank() const { return global_rank(static_cast<size_t>(place_.rank)); }
  size_t size() const { return place_.members.size(); }

  // Sends an equal part of `sent` to each member.
  void exchange_notes(std::span<const std::byte> sent, std::span<std::byte> received);
  void run(const Request& request);

 private:
  void within_host(drawbar_collective collective, const Request& whole);
  void across_hosts(drawbar_collective collective, const Request& whole) const;
  void run_in_two_levels(const Request& request);

  Placement place_;
  Backend all_;                           // null if all members are on one host
  Backend counterparts_;                  // set if there are several hosts with equally many members, and more than one
  std::unique_ptr<SharedMemory> memory_;  // set in both of those cases
  Group* neighbours_ = nullptr;
};

}  // namespace drawbar::communication
