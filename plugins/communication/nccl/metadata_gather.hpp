// All-gathers a few values from each rank into host memory, through the group's stream. Ranks use it to compare the
// signatures and counts of a collective.
#pragma once

#include <cstring>
#include <span>

#include "group_context.hpp"
#include "staging_buffer.hpp"

namespace drawbar::communication {

template <class Value>
class MetadataGather {
 public:
  MetadataGather(const GroupContext& context, StagingBuffer::Pool& pool, std::span<const Value> own)
      : context_(&context), length_(own.size()), staging_(pool, own.size_bytes() * context.members.size()) {
    std::memcpy(staging_.host() + offset_of(context.rank), own.data(), own.size_bytes());
  }

  void send() const {
    std::byte* own = staging_.device() + offset_of(context_->rank);
    context_->stream.copy(own, staging_.host() + offset_of(context_->rank), offset_of(1));
    check_nccl(ncclAllGather(own, staging_.device(), offset_of(1), ncclUint8, context_->communicator.get(),
                             context_->stream.get()));
  }

  // Enqueues the copy to the host. Call it after `send`, once the communicator is ready again.
  void fetch() {
    staging_.download(context_->stream);
    arrival_.record(context_->stream.get());
  }

  bool has_arrived() const { return arrival_.is_complete(); }
  const Value* from(int member) const { return reinterpret_cast<const Value*>(staging_.host() + offset_of(member)); }

 private:
  size_t offset_of(int member) const { return static_cast<size_t>(member) * length_ * sizeof(Value); }

  const GroupContext* context_;
  size_t length_;
  StagingBuffer staging_;
  Event arrival_;
};

}  // namespace drawbar::communication
