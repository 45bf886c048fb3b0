#include "route.hpp"

#include <numeric>

#include "communication/common/reduce.hpp"

namespace drawbar::communication {
namespace {

// Below this size, two more rounds take longer than the bytes that they save.
constexpr int64_t fewest_bytes_in_two_levels = 4096;
constexpr double usual_timeout_s = 1800;

drawbar_buffer buffer_at(const std::byte* data, int64_t count, drawbar_type type) {
  return {const_cast<std::byte*>(data), count, type, {DRAWBAR_CPU, 0}};
}

at::Tensor scratch(int64_t bytes) { return at::empty({bytes}, at::kByte); }
std::byte* data_of(const at::Tensor& bytes) { return static_cast<std::byte*>(bytes.data_ptr()); }

void run_on(c10d::Backend& gloo, const Request& request) {
  if (request.signature.kind != DRAWBAR_REDUCE_SCATTER) {
    if (const Work work = start_on(gloo, request, at::kCPU)) work->wait();
    return;
  }
  // Gloo's own reduce-scatter sends as much as an all-reduce.
  if (request.bytes == 0) return;
  at::Tensor parts = scratch(request.bytes * gloo.getSize());
  at::Tensor sent = at::from_blob(const_cast<std::byte*>(request.send), parts.sizes(), at::kByte);
  std::vector<int64_t> equal_parts;
  gloo.alltoall_base(parts, sent, equal_parts, equal_parts)->wait();
  std::vector<const std::byte*> sources(static_cast<size_t>(gloo.getSize()));
  for (int64_t first = 0; const std::byte*& source : sources)
    source = data_of(parts) + std::exchange(first, first + request.bytes);
  reduce(request.signature.type, request.signature.reduction, sources, request.receive, request.signature.count);
}

// Returns the collective that a request was made from. It borrows the request's tag and counts.
drawbar_collective collective_of(const Request& request, int64_t size) {
  const Signature& signature = request.signature;
  const auto total = [&](const std::vector<int64_t>& counts, int32_t spreading_kind) {
    if (signature.kind == DRAWBAR_ALL_TO_ALL) return std::reduce(counts.begin(), counts.end());
    return signature.count * (signature.kind == spreading_kind ? size : 1);
  };
  drawbar_collective collective =
      drawbar_describe(signature.kind, nullptr,
                       buffer_at(request.send, total(request.send_counts, DRAWBAR_REDUCE_SCATTER), signature.type),
                       buffer_at(request.receive, total(request.receive_counts, DRAWBAR_ALL_GATHER), signature.type));
  collective.root = signature.root;
  collective.send_counts = request.send_counts.data();
  collective.receive_counts = request.receive_counts.data();
  return collective;
}

// Returns how many members each host has, if that is the same for all, and else 1. The hosts' numbers ascend.
int members_a_host(const std::vector<int>& hosts) {
  if (hosts.empty()) return 1;
  const auto count = std::ranges::count(hosts, hosts[0]);
  const auto has_as_many = [&](int host) { return std::ranges::count(hosts, host) == count; };
  return std::ranges::all_of(hosts, has_as_many) ? static_cast<int>(count) : 1;
}

}  // namespace

Route::Route(Placement placement) : place_(std::move(placement)) {
  const auto all = static_cast<int>(size());
  const int local = members_a_host(place_.hosts);
  const int local_rank = place_.rank % local;
  if (local == 1 || local < all) all_ = connect_hosts(place_.key, place_.rank, all, place_.timeout_s);
  if (local == 1) return;
  if (local < all) {
    counterparts_ = connect_hosts(place_.key + "/across." + std::to_string(local_rank), place_.rank / local,
                                  all / local, place_.timeout_s);
  }
  const std::string id =
      std::to_string(std::hash<std::string>()(place_.key)) + "-" + std::to_string(place_.rank / local);
  memory_ = std::make_unique<SharedMemory>(Seconds(place_.timeout_s.value_or(usual_timeout_s)));
  neighbours_ = &memory_->join(
      {sizeof(drawbar_world), local_rank, local, local_rank, local, id.c_str(), [] { return -1; }, {}, nullptr});
}

void Route::exchange_notes(std::span<const std::byte> sent, std::span<std::byte> received) {
  const std::vector<int64_t> counts(size(), static_cast<int64_t>(sent.size() / size()));
  drawbar_collective notes = drawbar_describe(DRAWBAR_ALL_TO_ALL, "the next collective",
                                              buffer_at(sent.data(), std::ssize(sent), DRAWBAR_UINT8),
                                              buffer_at(received.data(), std::ssize(received), DRAWBAR_UINT8));
  notes.send_counts = notes.receive_counts = counts.data();
  run({notes, static_cast<int>(size())});
}

void Route::run(const Request& request) {
  const int32_t kind = request.signature.kind;
  if (!all_) return within_host(collective_of(request, neighbours_->size()), request);
  const bool has_levels = kind == DRAWBAR_ALL_REDUCE || kind == DRAWBAR_REDUCE_SCATTER || kind == DRAWBAR_ALL_GATHER;
  counterparts_ && has_levels && request.bytes >= fewest_bytes_in_two_levels ? run_in_two_levels(request)
                                                                             : run_on(*all_, request);
}

void Route::within_host(drawbar_collective collective, const Request& whole) {
  collective.tag = whole.signature.tag.data();
  collective.reduction = whole.signature.reduction;
  memory_->wait(*neighbours_, memory_->start(*neighbours_, collective));
}

void Route::across_hosts(drawbar_collective collective, const Request& whole) const {
  collective.reduction = whole.signature.reduction;
  run_on(*counterparts_, {collective, counterparts_->getSize()});
}

void Route::run_in_two_levels(const Request& request) {
  const drawbar_collective whole = collective_of(request, static_cast<int64_t>(size()));
  const int64_t count = request.signature.count;
  const int64_t local = neighbours_->size();
  const auto describe = [](int32_t kind, drawbar_buffer send, drawbar_buffer receive) {
    return drawbar_describe(kind, "", send, receive);
  };
  if (whole.kind == DRAWBAR_ALL_REDUCE) {
    const drawbar_buffer even = drawbar_subrange(whole.receive, 0, count / local * local);
    const drawbar_buffer own = drawbar_subrange(even, count / local * neighbours_->rank(), count / local);
    within_host(describe(DRAWBAR_REDUCE_SCATTER, even, own), request);
    across_hosts(describe(DRAWBAR_ALL_REDUCE, {}, own), request);
    within_host(describe(DRAWBAR_ALL_GATHER, own, even), request);
    drawbar_collective rest =
        describe(DRAWBAR_ALL_REDUCE, {}, drawbar_subrange(whole.receive, even.count, count % local));
    rest.reduction = request.signature.reduction;
    return run_on(*all_, {rest, static_cast<int>(size())});
  }
  // This has the part of each of this rank's counterparts.
  const int64_t hosts = counterparts_->getSize();
  const at::Tensor memory = scratch(request.bytes * hosts);
  const drawbar_buffer parts = buffer_at(data_of(memory), count * hosts, request.signature.type);
  const bool gathers = whole.kind == DRAWBAR_ALL_GATHER;
  if (gathers) across_hosts(describe(DRAWBAR_ALL_GATHER, whole.send, parts), request);
  for (int64_t host = 0; host < hosts; ++host) {
    const drawbar_buffer part = drawbar_subrange(parts, host * count, count);
    const drawbar_buffer of_host =
        drawbar_subrange(gathers ? whole.receive : whole.send, host * local * count, local * count);
    within_host(gathers ? describe(whole.kind, part, of_host) : describe(whole.kind, of_host, part), request);
  }
  if (!gathers) across_hosts(describe(DRAWBAR_REDUCE_SCATTER, parts, whole.receive), request);
}

}  // namespace drawbar::communication
