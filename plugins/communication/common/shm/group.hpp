// A process group over shared memory, and the mailbox through which each rank passes data to the other members.
#pragma once

#include <deque>
#include <optional>

#include "communication/common/request.hpp"
#include "communication/common/task.hpp"
#include "segment.hpp"

namespace drawbar::communication {

constexpr int64_t staging_bytes = int64_t{256} * 1024;

// Each rank has one mailbox for each group, and only that rank writes it. Posts and staging buffers are
// double-buffered: a rank that has seen everybody in round n + 1 knows that all are done with round n, so it can reuse
// that slot.
struct Mailbox {
  struct Post {
    int64_t data;  // offset in the segment
    bool in_place;
    Signature signature;
  };

  alignas(128) std::atomic<int64_t> round;     // the latest round that the rank has posted
  alignas(128) std::atomic<int64_t> finished;  // how many collectives the rank has finished reading
  alignas(128) std::array<Post, 2> posts;
  alignas(128) std::array<std::array<std::byte, staging_bytes>, 2> staging_buffers;
};

// Runs a group's collectives in order, without ever blocking. A collective is a series of rounds: every
// member posts some data, and once all have, each reads what it needs from the others.
class Group {
 public:
  struct Member {
    int world_rank;
    int64_t mailbox;  // offset in the segment
  };

  Group(Segment& segment, std::vector<Member> members);

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(members_.size()); }
  int world_rank(int member) const { return members_[static_cast<size_t>(member)].world_rank; }

  drawbar_ticket enqueue(const drawbar_collective& collective);
  bool is_done(drawbar_ticket ticket) const;

  // Makes what progress it can without blocking, and returns whether it made any.
  bool advance();

  // The world ranks that hold up the oldest unfinished collective, and a name for it.
  std::vector<int> awaited_ranks() const;
  std::string oldest_collective() const;

  // The algorithms in collectives.cpp use these. Data in the segment is posted in place; other data is copied to the
  // staging buffer first.
  bool is_shared(const std::byte* data) const { return segment_->contains(data); }
  std::byte* staging() const { return mailbox_of(rank_).staging_buffers[static_cast<size_t>(round_ + 1) % 2].data(); }
  std::suspend_always post(const std::byte* data);
  const std::byte* data_of(int member) const { return segment_->at(post_of(member).data); }
  bool is_in_place(int member) const { return post_of(member).in_place; }
  bool is_all_in_place() const;

 private:
  struct Work {
    Request request;
    bool is_read_in_place = false;  // peers read the caller's buffer, so the work is not done until they are
  };

  Mailbox& mailbox_of(int member) const;
  const Mailbox::Post& post_of(int member) const;
  Work& running_work() { return works_[static_cast<size_t>(finished_ - retired_)]; }
  bool has_everyone_reached(std::atomic<int64_t> Mailbox::* counter, int64_t value) const;
  void check_signatures() const;
  void store_and_wake(std::atomic<int64_t> Mailbox::* counter, int64_t value) const;
  bool run_next_round();
  bool retire_oldest();

  Segment* segment_;
  std::vector<Member> members_;
  int rank_ = 0;
  int64_t round_ = 0;
  int64_t finished_ = 0;
  int64_t retired_ = 0;
  std::deque<Work> works_;  // the unretired collectives; the first has the ticket `retired_`
  std::optional<Task> task_;
};

}  // namespace drawbar::communication
