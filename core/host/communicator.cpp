#include "host/communicator.hpp"

#include <map>
#include <numeric>

#include "process/environment.hpp"
#include "process/launcher_link.hpp"

namespace drawbar::host {

Communicator::Communicator(Choice choice)
    : instance_(std::move(choice)), table_(instance_.plugin().table<drawbar_communication>()) {
  static std::map<std::string, int> worlds_made;
  const process::Placement place = process::placement();
  const std::string id = place.job + "-" + std::to_string(worlds_made[place.job]++);
  const drawbar_world world{sizeof(drawbar_world),   place.rank,       place.size,
                            place.local_rank,        place.local_size, id.c_str(),
                            &process::departed_rank, {DRAWBAR_CPU, 0}, nullptr};
  instance_.check(table_.join(instance_.get(), &world, &group_));
  rank_ = place.rank;
  size_ = place.size;
}

Communicator Communicator::split(std::span<const int32_t> members) const {
  Communicator child = *this;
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

drawbar_ticket Communicator::start(const drawbar_collective& collective) const {
  drawbar_ticket ticket = 0;
  instance_.check(table_.start(instance_.get(), group_, &collective, &ticket));
  return ticket;
}

bool Communicator::test(drawbar_ticket ticket) const {
  int32_t done = 0;
  instance_.check(table_.test(instance_.get(), group_, ticket, &done));
  return done != 0;
}

void Communicator::wait(drawbar_ticket ticket) const { instance_.check(table_.wait(instance_.get(), group_, ticket)); }

std::shared_ptr<void> Communicator::allocate(drawbar_type type, int64_t count, drawbar_device device) const {
  drawbar_buffer buffer{nullptr, count, type, device};
  if (table_.allocate != nullptr) instance_.check(table_.allocate(instance_.get(), &buffer));
  if (buffer.data == nullptr) return nullptr;
  return {buffer.data,
          [instance = instance_.share(), release = table_.release](void* data) { release(instance.get(), data); }};
}

drawbar_collective collective(int32_t kind, const char* tag, drawbar_buffer send, drawbar_buffer receive) {
  return drawbar_describe(kind, tag, send, receive);
}

}  // namespace drawbar::host
