#pragma once

#include <deque>
#include <optional>

#include "communication/common/request.hpp"
#include "communication/common/task.hpp"
#include "runtime.hpp"

namespace drawbar::communication {

// Runs a group's collectives in order, without ever blocking. They are made of direct messages between the members,
// since MPI's own can neither add 16-bit floats in a fixed order nor say which rank is late.
class MessageGroup {
 public:
  // `tag` is that of no other group that shares two members with this one.
  MessageGroup(MPI_Comm world, std::vector<int> members, int rank, int tag);
  MessageGroup(MessageGroup&&) = delete;
  ~MessageGroup();

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(members_.size()); }
  int world_rank(int member) const { return members_.at(static_cast<size_t>(member)); }

  drawbar_ticket enqueue(const drawbar_collective& collective);
  bool is_done(drawbar_ticket ticket) const;

  // Does all that can be done now, and says whether that was anything.
  bool advance();

  // For the oldest unfinished collective.
  std::vector<Wait> waits() const;

 private:
  struct Message {
    MPI_Request request;
    int member;
    bool is_incoming;
  };
  struct Greeting {
    Signature signature;
    int64_t count;  // that an all-to-all sends to the one who is greeted
  };

  Task run(const Request& request);
  void greet(const Request& request);
  void check_greetings(const Request& request) const;
  void post_copies(const Request& request);
  void post(int member, const std::byte* outgoing, std::byte* incoming, int64_t bytes);

  MPI_Comm world_;
  std::vector<int> members_;
  int rank_;
  int tag_;
  int64_t finished_ = 0;
  std::deque<Request> requests_;
  std::optional<Task> task_;
  std::vector<Message> messages_;  // under way
  std::vector<Greeting> greetings_out_;
  std::vector<Greeting> greetings_in_;
  std::vector<std::byte> summands_;
};

}  // namespace drawbar::communication
