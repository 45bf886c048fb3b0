// Lengths here are in bytes. Data in private memory moves through the staging buffers piece by piece. When a round
// shows that every member's data is in the shared segment, all the rest is read in place in that round.
#include "collectives.hpp"

#include <numeric>
#include <span>

#include "communication/common/reduce.hpp"

namespace drawbar::communication {
namespace {

// Up to this size, one round in which everybody reduces everything beats two that share the work.
constexpr int64_t small_all_reduce_bytes = 4096;

struct Range {
  int64_t first;
  int64_t length;
};

// Returns each member's share of the staging buffer, rounded down to a multiple of every element size.
int64_t staging_bytes_per_member(const Group& group) { return staging_bytes / group.size() / 16 * 16; }

// The shard of `length` bytes that a member reduces.
Range shard_of(const Group& group, int member, int64_t length) {
  const int64_t each = (length + (int64_t{64} * group.size()) - 1) / (int64_t{64} * group.size()) * 64;
  const int64_t first = std::min(length, member * each);
  return {first, std::min(each, length - first)};
}

void copy_bytes(const std::byte* from, int64_t length, std::byte* to) {
  if (from != to) std::copy_n(from, length, to);
}

// Makes these ranges of `data` readable by the other ranks, at the same offsets from the returned address.
const std::byte* expose(const Group& group, const std::byte* data, std::initializer_list<Range> ranges) {
  if (group.is_shared(data)) return data;
  for (const Range& range : ranges) copy_bytes(data + range.first, range.length, group.staging() + range.first);
  return group.staging();
}

template <class Locate>
void reduce_members(const Group& group, const Request& request, std::byte* out, int64_t length,
                    const Locate& source_of) {
  std::vector<const std::byte*> sources(static_cast<size_t>(group.size()));
  for (int member = 0; member < group.size(); ++member) sources[static_cast<size_t>(member)] = source_of(member);
  reduce(request.signature.type, request.signature.reduction, sources, out, length / request.element_bytes);
}

// Collectives without data run as a barrier too, so that their signatures are still compared.
Task barrier(Group& group) { co_await group.post(nullptr); }

Task broadcast(Group& group, const Request& request) {
  const int root = request.signature.root;
  for (int64_t done = 0, length = 0; done < request.bytes; done += length) {
    std::byte* data = request.receive + done;
    length = std::min(staging_bytes, request.bytes - done);
    const std::byte* exposed = group.rank() == root ? expose(group, data, {{0, length}}) : nullptr;
    co_await group.post(exposed);
    if (group.is_all_in_place()) length = request.bytes - done;
    if (group.rank() != root) copy_bytes(group.data_of(root), length, data);
  }
}

Task all_gather(Group& group, const Request& request) {
  for (int64_t done = 0, length = 0; done < request.bytes; done += length) {
    const std::byte* own = request.send + done;
    length = std::min(staging_bytes, request.bytes - done);
    const std::byte* exposed = expose(group, own, {{0, length}});
    co_await group.post(exposed);
    if (group.is_all_in_place()) length = request.bytes - done;
    for (int member = 0; member < group.size(); ++member) {
      const std::byte* source = member == group.rank() ? own : group.data_of(member);
      copy_bytes(source, length, request.receive + (member * request.bytes) + done);
    }
  }
}

Task reduce_scatter(Group& group, const Request& request) {
  const int64_t piece = staging_bytes_per_member(group);
  const int rank = group.rank();
  const bool in_place = group.is_shared(request.send);
  for (int64_t done = 0, length = 0; done < request.bytes; done += length) {
    const std::byte* parts = request.send + done;
    length = std::min(piece, request.bytes - done);
    for (int member = 0; member < group.size() && !in_place; ++member) {
      if (member != rank) copy_bytes(parts + (member * request.bytes), length, group.staging() + (member * piece));
    }
    co_await group.post(in_place ? parts : group.staging());
    if (group.is_all_in_place()) length = request.bytes - done;
    reduce_members(group, request, request.receive + done, length, [&](int member) {
      if (member == rank) return parts + (rank * request.bytes);
      return group.data_of(member) + (rank * (group.is_in_place(member) ? request.bytes : piece));
    });
  }
}

Task small_all_reduce(Group& group, const Request& request) {
  copy_bytes(request.receive, request.bytes, group.staging());
  co_await group.post(group.staging());
  reduce_members(group, request, request.receive, request.bytes, [&](int member) { return group.data_of(member); });
}

// A reduce-scatter, and then an all-gather.
Task large_all_reduce(Group& group, const Request& request) {
  const int rank = group.rank();
  for (int64_t done = 0, length = 0; done < request.bytes; done += length) {
    std::byte* data = request.receive + done;
    length = std::min(staging_bytes, request.bytes - done);
    Range own = shard_of(group, rank, length);
    const int64_t own_end = own.first + own.length;
    const std::byte* exposed = expose(group, data, {{0, own.first}, {own_end, length - own_end}});
    co_await group.post(exposed);
    if (group.is_all_in_place()) length = request.bytes - done;
    own = shard_of(group, rank, length);
    reduce_members(group, request, data + own.first, own.length,
                   [&](int member) { return (member == rank ? data : group.data_of(member)) + own.first; });

    exposed = expose(group, data, {own});
    co_await group.post(exposed);
    for (int member = 0; member < group.size(); ++member) {
      const Range shard = shard_of(group, member, length);
      if (member != rank) copy_bytes(group.data_of(member) + shard.first, shard.length, data + shard.first);
    }
  }
}

// Each member has posted its send counts, its receive counts, and whether what it sends lies in the segment.
const int64_t* counts_of(const Group& group, int member) {
  return reinterpret_cast<const int64_t*>(group.data_of(member));
}

// Throws if the counts do not match. Returns the longest message between two ranks.
int64_t check_counts(const Group& group, const Request& request) {
  int64_t longest = 0;
  for (int from = 0; from < group.size(); ++from) {
    for (int to = 0; to < group.size(); ++to) {
      const int64_t sent = counts_of(group, from)[to];
      request.signature.expect_count(group.world_rank(from), sent, group.world_rank(to),
                                     counts_of(group, to)[group.size() + from]);
      if (from != to) longest = std::max(longest, sent * request.element_bytes);
    }
  }
  return longest;
}

Task all_to_all(Group& group, const Request& request) {
  auto* counts = reinterpret_cast<int64_t*>(group.staging());
  *std::ranges::copy(request.receive_counts, std::ranges::copy(request.send_counts, counts).out).out =
      group.is_shared(request.send) ? 1 : 0;
  co_await group.post(group.staging());
  const int64_t longest = check_counts(group, request);

  const int rank = group.rank();
  bool is_all_shared = true;
  std::vector<int64_t> sources;  // where each member's message for this rank starts
  for (int member = 0; member < group.size(); ++member) {
    const std::span posted(counts_of(group, member), (2 * request.send_counts.size()) + 1);
    is_all_shared = is_all_shared && posted.back() != 0;
    sources.push_back(std::reduce(posted.begin(), posted.begin() + rank) * request.element_bytes);
  }
  // The part of a member's message that starts `done` bytes into it.
  const auto part = [&](const std::vector<int64_t>& sizes, int member, int64_t done, int64_t most) {
    const int64_t first = std::reduce(sizes.begin(), sizes.begin() + member) * request.element_bytes;
    const int64_t length = sizes[static_cast<size_t>(member)] * request.element_bytes;
    return Range{first + std::min(done, length), std::clamp(length - done, int64_t{0}, most)};
  };
  if (is_all_shared) {
    co_await group.post(request.send);
    for (int member = 0; const int64_t source : sources) {
      const Range range = part(request.receive_counts, member, 0, INT64_MAX);
      copy_bytes(group.data_of(member++) + source, range.length, request.receive + range.first);
    }
    co_return;
  }
  const Range kept = part(request.send_counts, rank, 0, INT64_MAX);
  copy_bytes(request.send + kept.first, kept.length, request.receive + part(request.receive_counts, rank, 0, 0).first);

  const int64_t piece = staging_bytes_per_member(group);
  for (int64_t done = 0; done < longest; done += piece) {
    for (int member = 0; member < group.size(); ++member) {
      const Range range = part(request.send_counts, member, done, piece);
      if (member != rank) copy_bytes(request.send + range.first, range.length, group.staging() + (member * piece));
    }
    co_await group.post(group.staging());
    for (int member = 0; member < group.size(); ++member) {
      const Range range = part(request.receive_counts, member, done, piece);
      if (member != rank)
        copy_bytes(group.data_of(member) + (rank * piece), range.length, request.receive + range.first);
    }
  }
}

}  // namespace

Task run_collective(Group& group, const Request& request) {
  const int32_t kind = request.signature.kind;
  if (kind == DRAWBAR_ALL_TO_ALL) return all_to_all(group, request);
  if (request.bytes == 0) return barrier(group);
  if (kind == DRAWBAR_BROADCAST) return broadcast(group, request);
  if (kind == DRAWBAR_ALL_GATHER) return all_gather(group, request);
  if (kind == DRAWBAR_REDUCE_SCATTER) return reduce_scatter(group, request);
  return request.bytes <= small_all_reduce_bytes ? small_all_reduce(group, request) : large_all_reduce(group, request);
}

}  // namespace drawbar::communication
