// The server side of PMI-1, the protocol that MPICH's ranks use to find each other.
#pragma once

#include <poll.h>

#include <map>
#include <string>
#include <vector>

namespace drawbar::launcher {

// Only what MPICH needs in order to start: a key-value store and a barrier.
class PmiServer {
 public:
  // `job` differs between runs, and has no spaces.
  PmiServer(int ranks, std::string job);
  PmiServer(PmiServer&&) = delete;
  ~PmiServer();

  // Around each fork: before it, then in the rank or in the launcher.
  void open_connection();
  void become_rank() const;
  void rank_has_forked();

  std::vector<pollfd> descriptors() const;

  // Answers all that has been asked, without waiting.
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
