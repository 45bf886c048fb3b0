// A process group over MPI. Its collectives are built from point-to-point messages, since MPI's own can neither add
// 16-bit floats in a fixed order nor say which rank is late.
#pragma once

#include <deque>
#include <optional>

#include "communication/common/request.hpp"
#include "communication/common/task.hpp"
#include "runtime.hpp"

namespace drawbar::communication {

// Runs a group's collectives in order, without ever blocking.
class MpiProcessGroup {
 public:
  // `tag` must differ from that of every other group that shares two members with this one.
  MpiProcessGroup(MPI_Comm world, std::vector<int> members, int rank, int tag);
  MpiProcessGroup(MpiProcessGroup&&) = delete;
  ~MpiProcessGroup();

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(members_.size()); }
  int world_rank(int member) const { return members_.at(static_cast<size_t>(member)); }

  drawbar_ticket enqueue(const drawbar_collective& collective);
  bool is_done(drawbar_ticket ticket) const;

  // Makes what progress it can without blocking, and returns whether it made any.
  bool advance();

  // The peers that the oldest unfinished collective is waiting for.
  std::vector<StalledWait> waits() const;

 private:
  struct Message {
    MPI_Request request;
    int member;
    bool is_incoming;
  };
  // Exchanged before each collective, to detect ranks that called different ones.
  struct Handshake {
    Signature signature;
    int64_t count;  // for an all-to-all: the elements that the sender has for the receiver
  };

  Task run(const Request& request);
  void post_handshakes(const Request& request);
  void check_handshakes(const Request& request) const;
  void post_copies(const Request& request);
  void post(int member, const std::byte* outgoing, std::byte* incoming, int64_t bytes);

  MPI_Comm world_;
  std::vector<int> members_;
  int rank_;
  int tag_;
  int64_t finished_ = 0;
  std::deque<Request> requests_;
  std::optional<Task> task_;
  std::vector<Message> messages_;  // the sends and receives in flight
  std::vector<Handshake> handshakes_out_;
  std::vector<Handshake> handshakes_in_;
  std::vector<std::byte> summands_;
};

}  // namespace drawbar::communication
