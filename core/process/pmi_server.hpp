#pragma once

#include <poll.h>

#include <map>
#include <string>
#include <vector>

namespace drawbar::process {

// The little of PMI-1 that lets MPICH start under Drawbar's launcher: a table of keys, and a barrier.
class PmiServer {
 public:
  // `job` differs between runs, and has no spaces.
  PmiServer(int ranks, std::string job);
  PmiServer(PmiServer&&) = delete;
  ~PmiServer();

  // Around each fork: before it, then in the rank or in the launcher.
  void open_line();
  void become_rank() const;
  void rank_has_forked();

  std::vector<pollfd> descriptors() const;

  // Answers all that has been asked, without waiting.
  void serve();

 private:
  struct Line {
    int socket;
    std::string unread{};
    bool is_in_barrier = false;
  };

  std::string answer(Line& line, const std::string& request);
  void settle_barrier();

  int ranks_;
  std::string job_;
  int rank_end_ = -1;
  std::vector<Line> lines_;
  std::map<std::string, std::string> table_;
};

}  // namespace drawbar::process
