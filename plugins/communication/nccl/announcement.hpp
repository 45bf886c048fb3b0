#pragma once

#include <cstring>
#include <span>

#include "lane.hpp"
#include "staging.hpp"

namespace drawbar::communication {

// A few values from each member, gathered into the host memory of all.
template <class Value>
class Announcement {
 public:
  Announcement(const Lane& lane, Staging::Pool& pool, std::span<const Value> own)
      : lane_(&lane), length_(own.size()), staging_(pool, own.size_bytes() * lane.members.size()) {
    std::memcpy(staging_.host() + offset_of(lane.rank), own.data(), own.size_bytes());
  }

  void send() const {
    std::byte* own = staging_.device() + offset_of(lane_->rank);
    lane_->stream.copy(own, staging_.host() + offset_of(lane_->rank), offset_of(1));
    check_nccl(
        ncclAllGather(own, staging_.device(), offset_of(1), ncclUint8, lane_->communicator.get(), lane_->stream.get()));
  }

  // Once the communicator is ready again.
  void fetch() {
    staging_.download(lane_->stream);
    arrival_.record(lane_->stream.get());
  }

  bool has_arrived() const { return arrival_.has_happened(); }
  const Value* from(int member) const { return reinterpret_cast<const Value*>(staging_.host() + offset_of(member)); }

 private:
  size_t offset_of(int member) const { return static_cast<size_t>(member) * length_ * sizeof(Value); }

  const Lane* lane_;
  size_t length_;
  Staging staging_;
  Event arrival_;
};

}  // namespace drawbar::communication
