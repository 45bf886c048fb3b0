// The server side of PMI-1, the protocol that MPICH's ranks use to find each other.
#pragma once

#include <poll.h>

#include <map>
#include <string>
#include <vector>

namespace drawbar::launcher {

// Implements only what MPICH needs in order to start: a key-value store and a barrier.
class PmiServer {
 public:
  // `job` differs between runs, and has no spaces.
  PmiServer(int ranks, std::string job);
  PmiServer(PmiServer&&) = delete;
  ~PmiServer();

  // Call `open_connection` before each fork. After it, call `become_rank` in the child and `rank_has_forked` in the
  // launcher.
  void open_connection();
  void become_rank() const;
  void rank_has_forked();

  std::vector<pollfd> descriptors() const;

  // Answers all pending requests, without blocking.
  void serve();

 private:
  struct Connection {
    int socket;
    std::string unread{};
    bool is_in_barrier = false;
  };

  std::string answer(Connection& connection, const std::string& request);
  void settle_barrier();

  int ranks_;
  std::string job_;
  int rank_end_ = -1;
  std::vector<Connection> connections_;
  std::map<std::string, std::string> table_;
};

}  // namespace drawbar::launcher
