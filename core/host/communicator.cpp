#include "host/communicator.hpp"

#include <drawbar/sdk/plugin.hpp>
#include <numeric>

#include "drawbar/error.hpp"
#include "host/device.hpp"
#include "process/environment.hpp"
#include "process/launcher_link.hpp"
#include "process/timeline.hpp"

namespace drawbar::host {

namespace {

constexpr std::string_view span_name = "communication";

// Of a collective that needed no transport.
constexpr drawbar_ticket done_at_once = INT64_MIN;

drawbar_status share(const drawbar_world* /*world*/, void* bytes, int64_t count) noexcept {
  return sdk::guarded([&] {
    try {
      share_first_message({static_cast<uint8_t*>(bytes), static_cast<size_t>(count)});
    } catch (const PeerError& error) {
      throw sdk::Error(error.what(), DRAWBAR_PEER_FAILURE);
    }
  });
}

}  // namespace

Communicator::Communicator(Choice choice, drawbar_device device)
    : instance_(std::move(choice)), table_(instance_.plugin().table<drawbar_communication>()) {
  if (const auto why = instance_.plugin().why_unavailable()) instance_.fail(DRAWBAR_BAD_INPUT, *why);
  static std::map<std::string, int> worlds_made;
  const process::Placement place = process::placement();
  const std::string id = place.job + "-" + std::to_string(worlds_made[place.job]++);
  const drawbar_world world{sizeof(drawbar_world),   place.rank,       place.size,
                            place.local_rank,        place.local_size, id.c_str(),
                            &process::departed_rank, device,           share};
  instance_.check(table_.join(instance_.get(), &world, &group_));
  rank_ = place.rank;
  size_ = place.size;
}

Communicator Communicator::split(std::span<const int32_t> members) const {
  Communicator child = *this;
  child.staged_ = std::make_shared<Staged>();
  child.size_ = static_cast<int>(members.size());
  child.rank_ = static_cast<int>(std::ranges::find(members, rank_) - members.begin());
  instance_.check(table_.split(instance_.get(), group_, members.data(), child.size_, &child.group_));
  return child;
}

Communicator Communicator::duplicate() const {
  std::vector<int32_t> everyone(static_cast<size_t>(size_));
  std::iota(everyone.begin(), everyone.end(), 0);
  return split(everyone);
}

drawbar_ticket Communicator::start(drawbar_collective collective) const {
  const process::Span span(span_name);
  std::function<void()> send_back;
  if (collective.receive.device.type == DRAWBAR_CUDA && size_ == 1) {
    run_alone(collective);
    return done_at_once;
  }
  if (collective.receive.device.type == DRAWBAR_CUDA && !instance_.plugin().can(DRAWBAR_TAKES_CUDA))
    send_back = stage_on_host(collective, rank_);
  collective.stream = current_stream(collective.receive.device);
  drawbar_ticket ticket = 0;
  instance_.check(table_.start(instance_.get(), group_, &collective, &ticket));
  if (send_back) staged_->emplace(ticket, std::move(send_back));
  return ticket;
}

bool Communicator::test(drawbar_ticket ticket) const {
  const process::Span span(span_name);
  int32_t done = 1;
  if (ticket != done_at_once) instance_.check(table_.test(instance_.get(), group_, ticket, &done));
  if (done != 0) finish(ticket);
  return done != 0;
}

void Communicator::wait(drawbar_ticket ticket) const {
  const process::Span span(span_name);
  if (ticket != done_at_once) instance_.check(table_.wait(instance_.get(), group_, ticket));
  finish(ticket);
}

void Communicator::finish(drawbar_ticket ticket) const {
  if (const auto staged = staged_->extract(ticket)) staged.mapped()();
}

std::shared_ptr<void> Communicator::allocate(drawbar_type type, int64_t count, drawbar_device device) const {
  drawbar_buffer buffer{nullptr, count, type, device};
  if (table_.allocate != nullptr) instance_.check(table_.allocate(instance_.get(), &buffer));
  if (buffer.data == nullptr) return nullptr;
  return {buffer.data,
          [instance = instance_.share(), release = table_.release](void* data) { release(instance.get(), data); }};
}

drawbar_collective read_collective(const drawbar_collective* given) {
  // Read as zeros, the missing fields would make it a barrier.
  if (given->struct_size <= offsetof(drawbar_collective, stream))
    throw Error("a plugin's collective has too small a struct_size; set it to sizeof(drawbar_collective)");
  auto whole = read_sized<drawbar_collective>(given);
  whole.struct_size = sizeof(whole);
  return whole;
}

drawbar_collective collective(int32_t kind, const char* tag, drawbar_buffer send, drawbar_buffer receive) {
  return drawbar_describe(kind, tag, send, receive);
}

}  // namespace drawbar::host
