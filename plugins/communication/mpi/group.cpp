// Lengths here are in bytes.
#include "group.hpp"

#include <numeric>

#include "communication/common/reduce.hpp"

namespace drawbar::communication {

// This is not file-local, because the coroutine frame of `run` holds a Range, which GCC warns about in a unity build.
struct Range {  // NOLINT(misc-use-internal-linkage)
  int64_t first;
  int64_t length;
};

namespace {

// MPI's counts are ints, so longer messages are split.
constexpr int64_t max_message_bytes = int64_t{1} << 30;

// This limits the buffer that receives the other members' data during a reduction.
constexpr int64_t max_summand_bytes = int64_t{16} << 20;

Range part_of(const std::vector<int64_t>& counts, int member, int64_t element_bytes) {
  return {std::reduce(counts.begin(), counts.begin() + member) * element_bytes,
          counts[static_cast<size_t>(member)] * element_bytes};
}

// The range of the send buffer that a member reduces.
Range shard_of(const Request& request, int member, int members) {
  if (request.signature.kind == DRAWBAR_REDUCE_SCATTER) return {member * request.bytes, request.bytes};
  const int64_t each = (request.signature.count + members - 1) / members * request.element_bytes;
  const int64_t first = std::min(request.bytes, member * each);
  return {first, std::min(each, request.bytes - first)};
}

Range chunk_of(Range range, int64_t done, int64_t chunk_bytes) {
  return {range.first + std::min(done, range.length), std::clamp(range.length - done, int64_t{0}, chunk_bytes)};
}

}  // namespace

MpiProcessGroup::MpiProcessGroup(MPI_Comm world, std::vector<int> members, int rank, int tag)
    : world_(world),
      members_(std::move(members)),
      rank_(rank),
      tag_(tag),
      handshakes_out_(members_.size()),
      handshakes_in_(members_.size()) {}

MpiProcessGroup::~MpiProcessGroup() {
  for (Message& message : messages_) {
    if (!is_mpi_running() || message.request == MPI_REQUEST_NULL) continue;
    if (message.is_incoming) MPI_Cancel(&message.request);
    MPI_Request_free(&message.request);
  }
}

drawbar_ticket MpiProcessGroup::enqueue(const drawbar_collective& collective) {
  requests_.emplace_back(collective, size());
  return finished_ + std::ssize(requests_) - 1;
}

bool MpiProcessGroup::is_done(drawbar_ticket ticket) const {
  if (ticket < 0 || ticket >= finished_ + std::ssize(requests_)) throw sdk::Error("this group gave out no such ticket");
  return ticket < finished_;
}

bool MpiProcessGroup::advance() {
  bool moved = false;
  while (!requests_.empty()) {
    for (Message& message : messages_) {
      int is_complete = 0;
      check_mpi(MPI_Test(&message.request, &is_complete, MPI_STATUS_IGNORE));
    }
    moved = std::erase_if(messages_, [](const Message& message) { return message.request == MPI_REQUEST_NULL; }) > 0 ||
            moved;
    if (!messages_.empty()) break;
    if (!task_) task_.emplace(run(requests_.front()));
    task_->resume();
    moved = true;
    if (!task_->done()) continue;
    task_.reset();
    requests_.pop_front();
    ++finished_;
  }
  return moved;
}

std::vector<StalledWait> MpiProcessGroup::waits() const {
  std::vector<StalledWait> all(messages_.size());
  std::ranges::transform(messages_, all.begin(), [&](const Message& message) {
    return StalledWait{world_rank(rank_), world_rank(message.member), requests_.front().signature.describe()};
  });
  return all;
}

// Posts a send if `outgoing` is set, and a receive otherwise.
void MpiProcessGroup::post(int member, const std::byte* outgoing, std::byte* incoming, int64_t bytes) {
  for (int64_t done = 0; done < bytes && member != rank_; done += max_message_bytes) {
    const auto length = static_cast<int>(std::min(max_message_bytes, bytes - done));
    MPI_Request* request = &messages_.emplace_back(MPI_REQUEST_NULL, member, outgoing == nullptr).request;
    check_mpi(outgoing != nullptr
                  ? MPI_Isend(outgoing + done, length, MPI_BYTE, world_rank(member), tag_, world_, request)
                  : MPI_Irecv(incoming + done, length, MPI_BYTE, world_rank(member), tag_, world_, request));
  }
}

void MpiProcessGroup::post_handshakes(const Request& request) {
  for (size_t member = 0; member < members_.size(); ++member) {
    handshakes_in_[member] =
        handshakes_out_[member] = {request.signature, request.send_counts.empty() ? 0 : request.send_counts[member]};
    post(static_cast<int>(member), nullptr, reinterpret_cast<std::byte*>(&handshakes_in_[member]), sizeof(Handshake));
    post(static_cast<int>(member), reinterpret_cast<const std::byte*>(&handshakes_out_[member]), nullptr,
         sizeof(Handshake));
  }
}

void MpiProcessGroup::check_handshakes(const Request& request) const {
  for (size_t member = 0; member < members_.size(); ++member) {
    const Handshake& handshake = handshakes_in_[member];
    request.signature.expect_same(world_rank(rank_), handshake.signature, members_[member]);
    if (!request.receive_counts.empty())
      request.signature.expect_count(members_[member], handshake.count, world_rank(rank_),
                                     request.receive_counts[member]);
  }
}

// Posts the transfers that need no arithmetic. For an all-reduce, that is the all-gather of the reduced shards.
void MpiProcessGroup::post_copies(const Request& request) {
  const int32_t kind = request.signature.kind;
  const std::byte* source = kind == DRAWBAR_ALL_GATHER || kind == DRAWBAR_ALL_TO_ALL ? request.send : request.receive;
  for (int member = 0; member < size(); ++member) {
    Range out{0, request.bytes};
    Range in{member * request.bytes, request.bytes};
    if (kind == DRAWBAR_BROADCAST) {
      out.length = rank_ == request.signature.root ? request.bytes : 0;
      in = {0, member == request.signature.root ? request.bytes : 0};
    } else if (kind == DRAWBAR_ALL_REDUCE) {
      out = shard_of(request, rank_, size());
      in = shard_of(request, member, size());
    } else if (kind == DRAWBAR_ALL_TO_ALL) {
      out = part_of(request.send_counts, member, request.element_bytes);
      in = part_of(request.receive_counts, member, request.element_bytes);
    }
    post(member, nullptr, request.receive + in.first, in.length);
    post(member, source + out.first, nullptr, out.length);
    if (member == rank_ && source + out.first != request.receive + in.first)
      std::copy_n(source + out.first, out.length, request.receive + in.first);
  }
}

// The coroutine of one collective. `advance` resumes it whenever no message is in flight.
Task MpiProcessGroup::run(const Request& request) {
  post_handshakes(request);
  co_await std::suspend_always();
  check_handshakes(request);
  const int32_t kind = request.signature.kind;
  if (kind == DRAWBAR_ALL_REDUCE || kind == DRAWBAR_REDUCE_SCATTER) {
    const std::byte* source = kind == DRAWBAR_ALL_REDUCE ? request.receive : request.send;
    const Range own = shard_of(request, rank_, size());
    std::byte* result = request.receive + (kind == DRAWBAR_ALL_REDUCE ? own.first : 0);
    const int64_t longest = shard_of(request, 0, size()).length;
    const int64_t chunk_bytes = std::min(longest, max_summand_bytes / size() / 8 * 8);
    summands_.resize(std::max(summands_.size(), static_cast<size_t>(chunk_bytes * size())));
    for (int64_t done = 0; done < longest; done += chunk_bytes) {
      const Range mine = chunk_of(own, done, chunk_bytes);
      std::vector<const std::byte*> summands;
      for (int member = 0; member < size(); ++member) {
        const Range theirs = chunk_of(shard_of(request, member, size()), done, chunk_bytes);
        post(member, nullptr, summands_.data() + (member * chunk_bytes), mine.length);
        post(member, source + theirs.first, nullptr, theirs.length);
        summands.push_back(member == rank_ ? source + mine.first : summands_.data() + (member * chunk_bytes));
      }
      co_await std::suspend_always();
      reduce(request.signature.type, request.signature.reduction, summands, result + (mine.first - own.first),
             mine.length / request.element_bytes);
    }
  }
  if (kind != DRAWBAR_REDUCE_SCATTER) post_copies(request);
  co_await std::suspend_always();
}

}  // namespace drawbar::communication
