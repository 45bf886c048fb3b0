#include "tensor/communicator.hpp"

#include <numeric>

#include "base/span.hpp"
#include "drawbar/error.hpp"
#include "tensor/buffer.hpp"
#include "tensor/device.hpp"

namespace drawbar::tensor {

namespace {

constexpr std::string_view span_name = "communication";

// The ticket of a collective that needed no transport.
constexpr drawbar_ticket done_at_once = INT64_MIN;

// Points the collective at host copies of its GPU buffers, for a transport that takes only host memory. The returned
// function copies the result back to the GPU; call it when the collective is done.
std::function<void()> stage_on_host(drawbar_collective& collective, int rank) {
  const at::Tensor target = view_of(collective.receive);
  const auto replace = [&](drawbar_buffer& buffer, bool is_read) {
    const at::Tensor copy = empty_on_host(buffer.count, target.scalar_type(), target.device());
    if (is_read) transfer(copy, view_of(buffer));
    buffer = buffer_of(copy);
    return copy;
  };
  const bool is_root = collective.kind == DRAWBAR_BROADCAST && collective.root == rank;
  const at::Tensor sent = collective.kind >= DRAWBAR_REDUCE_SCATTER ? replace(collective.send, true) : at::Tensor();
  const at::Tensor received = replace(collective.receive, is_root || collective.kind == DRAWBAR_ALL_REDUCE);
  wait_for(target.device());
  return [target, buffers = std::pair(sent, received)] { transfer(target, buffers.second); };
}

}  // namespace

Communicator::Communicator(host::Instance transport, const drawbar_world& world)
    : instance_(std::move(transport)),
      table_(instance_.plugin().table<drawbar_communication>()),
      rank_(world.rank),
      size_(world.size) {
  instance_.check(table_.join(instance_.get(), &world, &group_));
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
  const base::Span span(span_name);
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
  const base::Span span(span_name);
  int32_t done = 1;
  if (ticket != done_at_once) instance_.check(table_.test(instance_.get(), group_, ticket, &done));
  if (done != 0) finish(ticket);
  return done != 0;
}

void Communicator::wait(drawbar_ticket ticket) const {
  const base::Span span(span_name);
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
  // The missing fields would be read as zeros, which would turn the collective into a barrier.
  if (given->struct_size <= offsetof(drawbar_collective, stream))
    throw Error("a plugin's collective has too small a struct_size; set it to sizeof(drawbar_collective)");
  auto whole = host::read_sized<drawbar_collective>(given);
  whole.struct_size = sizeof(whole);
  return whole;
}

void run_alone(const drawbar_collective& collective) {
  if (collective.kind >= DRAWBAR_REDUCE_SCATTER && collective.receive.data != collective.send.data)
    view_of(collective.receive).copy_(view_of(collective.send));
}

drawbar_collective collective(int32_t kind, const char* tag, drawbar_buffer send, drawbar_buffer receive) {
  return drawbar_describe(kind, tag, send, receive);
}

}  // namespace drawbar::tensor
