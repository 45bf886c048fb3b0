#include "operation.hpp"

#include "payload.hpp"

namespace drawbar::communication {

Operation::Operation(const Lane& lane, Staging::Pool& pool, const drawbar_collective& collective, int gpu)
    : lane_(&lane),
      is_on_device_(collective.kind != DRAWBAR_BARRIER && collective.receive.device.type == DRAWBAR_CUDA),
      request_(collective, lane.size(), is_on_device_ ? DRAWBAR_CUDA : DRAWBAR_CPU),
      source_(request_.receive),
      callers_stream_(static_cast<cudaStream_t>(collective.stream)) {
  if (lane.size() > 1) signatures_.emplace(lane, pool, std::span(&request_.signature, 1));
  if (collective.kind == DRAWBAR_BARRIER) return;

  if (collective.kind == DRAWBAR_ALL_TO_ALL) {
    const int own = lane.world_rank(lane.rank);
    request_.signature.expect_count(own, collective.send_counts[lane.rank], own, collective.receive_counts[lane.rank]);
    std::vector<int64_t> both = request_.send_counts;
    both.insert(both.end(), request_.receive_counts.begin(), request_.receive_counts.end());
    if (lane.size() > 1) counts_.emplace(lane, pool, both);
  }

  const bool has_one_buffer = collective.kind == DRAWBAR_BROADCAST || collective.kind == DRAWBAR_ALL_REDUCE;
  const drawbar_buffer& source = has_one_buffer ? collective.receive : collective.send;
  source_ = static_cast<const std::byte*>(source.data);
  receive_bytes_ = static_cast<size_t>(collective.receive.count * request_.element_bytes);
  if (is_on_device_) {
    if (source.device.index != gpu || collective.receive.device.index != gpu)
      throw sdk::Error(describe() + ": the buffers must be on this rank's GPU, number " + std::to_string(gpu));
    start_.record(callers_stream_);
  } else if (lane.size() > 1) {
    staged_source_.emplace(pool, static_cast<size_t>(source.count * request_.element_bytes));
    staged_result_.emplace(pool, receive_bytes_);
    std::copy_n(source_, staged_source_->size(), staged_source_->host());
  }
}

// It pauses after each call of NCCL's, whose kernel is not on the stream until the communicator is ready.
Task Operation::enqueue() {
  const Stream& stream = lane_->stream;
  if (is_on_device_) start_.hold_back(stream.get());
  if (signatures_) {
    signatures_->send();
    co_await std::suspend_always();
    signatures_->fetch();
  }
  if (counts_) {
    counts_->send();
    co_await std::suspend_always();
    counts_->fetch();
  }
  if (staged_source_) {
    staged_source_->upload(stream);
    launch_payload(*lane_, request_, staged_source_->device(), staged_result_->device());
    co_await std::suspend_always();
    staged_result_->download(stream);
  } else if (is_on_device_ && lane_->size() > 1) {
    launch_payload(*lane_, request_, source_, request_.receive);
    co_await std::suspend_always();
  } else if (is_on_device_) {
    stream.copy(request_.receive, source_, receive_bytes_);
  }
  end_.record(stream.get());
}

void Operation::compare_announcements() {
  const Lane& lane = *lane_;
  if (signatures_ && !signatures_agree_ && signatures_->has_arrived()) {
    for (int member = 0; member < lane.size(); ++member)
      request_.signature.expect_same(lane.world_rank(lane.rank), *signatures_->from(member), lane.world_rank(member));
    signatures_agree_ = true;
  }
  if (counts_ && signatures_agree_ && !counts_agree_ && counts_->has_arrived()) {
    for (int sender = 0; sender < lane.size(); ++sender) {
      for (int receiver = 0; receiver < lane.size(); ++receiver)
        request_.signature.expect_count(lane.world_rank(sender), counts_->from(sender)[receiver],
                                        lane.world_rank(receiver), counts_->from(receiver)[lane.size() + sender]);
    }
    counts_agree_ = true;
  }
}

// The end is asked for first, so that it cannot pass before the announcements have been compared.
bool Operation::has_finished() {
  const bool has_ended = end_.has_happened();
  compare_announcements();
  return has_ended;
}

void Operation::hand_over() {
  end_.hold_back(callers_stream_);
  is_handed_over_ = true;
}

void Operation::deliver() const {
  const std::byte* result = staged_result_ ? staged_result_->host() : source_;
  if (!is_on_device_ && result != request_.receive) std::copy_n(result, receive_bytes_, request_.receive);
}

}  // namespace drawbar::communication
