#include "request.hpp"

#include <drawbar/sdk/plugin.hpp>
#include <numeric>
#include <utility>

#include "reduce.hpp"

namespace drawbar::communication {
namespace {

constexpr std::array kind_names{"barrier", "broadcast", "all-reduce", "reduce-scatter", "all-gather", "all-to-all"};
constexpr std::array reduction_names{"sum", "max", "min"};

bool reduces(int32_t kind) { return kind == DRAWBAR_ALL_REDUCE || kind == DRAWBAR_REDUCE_SCATTER; }

bool adds_up(const std::vector<int64_t>& counts, const drawbar_buffer& buffer) {
  return std::ranges::min(counts) >= 0 && std::reduce(counts.begin(), counts.end()) == buffer.count;
}

// A tag that is too long is cut and ends in its hash, so that two long tags still differ.
void store_tag(std::string_view tag, std::span<char> stored) {
  const size_t room = stored.size() - 1;
  tag.copy(stored.data(), room);
  if (tag.size() <= room) return;
  const std::string ending = "..." + std::to_string(static_cast<uint32_t>(std::hash<std::string_view>()(tag)));
  ending.copy(&stored[room - ending.size()], ending.size());
}

}  // namespace

std::string Signature::describe() const {
  std::string text = std::string(kind_names.at(static_cast<size_t>(kind))) + " \"" + tag.data() + "\"";
  if (kind == DRAWBAR_BARRIER) return text;
  const std::string elements = std::to_string(8 * drawbar_type_bytes(type)) + "-bit elements";
  text += " (" + (kind == DRAWBAR_ALL_TO_ALL ? elements : std::to_string(count) + " " + elements);
  text += " of DLPack type " + std::to_string(type & 0xFFU);
  if (reduces(kind)) text += std::string(", ") + reduction_names.at(static_cast<size_t>(reduction));
  if (kind == DRAWBAR_BROADCAST) text += ", root " + std::to_string(root);
  return text + ")";
}

void Signature::expect_same(int rank, const Signature& other, int other_rank) const {
  if (*this == other) return;
  throw sdk::Error("the ranks called different collectives: rank " + std::to_string(rank) + " is in " + describe() +
                   ", but rank " + std::to_string(other_rank) + " is in " + other.describe() +
                   "; make all ranks run the same units, layers and collectives in the same order");
}

void Signature::expect_count(int sender, int64_t sent, int receiver, int64_t expected) const {
  if (sent == expected) return;
  throw sdk::Error(describe() + ": rank " + std::to_string(sender) + " sends " + std::to_string(sent) +
                   " elements to rank " + std::to_string(receiver) + ", which expects " + std::to_string(expected));
}

Request::Request(const drawbar_collective& collective, int group_size, int32_t device_type)
    : send(static_cast<const std::byte*>(collective.send.data)),
      receive(static_cast<std::byte*>(collective.receive.data)) {
  const std::string_view tag = collective.tag != nullptr ? collective.tag : "";
  const auto expect = [&](bool condition, const char* problem) {
    if (!condition) throw sdk::Error("collective \"" + std::string(tag) + "\": " + problem);
  };
  const int32_t kind = collective.kind;
  const drawbar_buffer& in = collective.send;
  const drawbar_buffer& out = collective.receive;
  expect(kind >= 0 && std::cmp_less(kind, kind_names.size()), "unknown kind");
  signature.kind = kind;
  store_tag(tag, signature.tag);
  if (kind == DRAWBAR_BARRIER) return;

  signature.type = out.type;
  signature.count = out.count;
  element_bytes = drawbar_type_bytes(out.type);
  expect(out.device.type == device_type, "the buffers must be in host memory");
  expect(element_bytes > 0 && out.count >= 0, "the receive buffer has no valid type or count");
  if (kind != DRAWBAR_BROADCAST && kind != DRAWBAR_ALL_REDUCE) {
    expect(in.type == out.type && in.device.type == device_type, "the buffers differ in type or device");
  }
  if (reduces(kind)) {
    signature.reduction = collective.reduction;
    expect(can_reduce(out.type, collective.reduction), "no such reduction for this type");
  }
  if (kind == DRAWBAR_BROADCAST) {
    signature.root = collective.root;
    expect(collective.root >= 0 && collective.root < group_size, "the root is not in the group");
  } else if (kind == DRAWBAR_REDUCE_SCATTER) {
    expect(in.count == out.count * group_size, "the send buffer must hold one part for each rank");
  } else if (kind == DRAWBAR_ALL_GATHER) {
    signature.count = in.count;
    expect(out.count == in.count * group_size, "the receive buffer must hold one part for each rank");
  } else if (kind == DRAWBAR_ALL_TO_ALL) {
    signature.count = 0;
    expect(collective.send_counts != nullptr && collective.receive_counts != nullptr, "the counts are missing");
    send_counts.assign(collective.send_counts, collective.send_counts + group_size);
    receive_counts.assign(collective.receive_counts, collective.receive_counts + group_size);
    expect(adds_up(send_counts, in) && adds_up(receive_counts, out), "the counts do not add up to the buffers");
  }
  bytes = signature.count * element_bytes;
}

void check_members(std::span<const int32_t> members, int rank, int size) {
  if (!std::ranges::is_sorted(members) || !std::ranges::binary_search(members, rank) || members.front() < 0 ||
      members.back() >= size)
    throw sdk::Error("a new group's members must be ascending ranks of its parent, the caller among them");
}

}  // namespace drawbar::communication
