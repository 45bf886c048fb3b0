#include "work.hpp"

#include "collectives.hpp"

namespace drawbar::communication {

Work::Work(const GroupContext& context, StagingBuffer::Pool& pool, const drawbar_collective& collective, int gpu,
           bool is_checked)
    : context_(&context),
      is_on_device_(collective.kind != DRAWBAR_BARRIER && collective.receive.device.type == DRAWBAR_CUDA),
      request_(collective, context.size(), is_on_device_ ? DRAWBAR_CUDA : DRAWBAR_CPU),
      source_(request_.receive),
      caller_stream_(static_cast<cudaStream_t>(collective.stream)) {
  // A barrier consists only of this exchange of signatures.
  if (context.size() > 1 && (is_checked || collective.kind == DRAWBAR_BARRIER))
    signatures_.emplace(context, pool, std::span(&request_.signature, 1));
  if (collective.kind == DRAWBAR_BARRIER) return;

  if (collective.kind == DRAWBAR_ALL_TO_ALL) {
    const int own = context.world_rank(context.rank);
    request_.signature.expect_count(own, collective.send_counts[context.rank], own,
                                    collective.receive_counts[context.rank]);
    std::vector<int64_t> both = request_.send_counts;
    both.insert(both.end(), request_.receive_counts.begin(), request_.receive_counts.end());
    if (signatures_) counts_.emplace(context, pool, both);
  }

  const bool has_one_buffer = collective.kind == DRAWBAR_BROADCAST || collective.kind == DRAWBAR_ALL_REDUCE;
  const drawbar_buffer& source = has_one_buffer ? collective.receive : collective.send;
  source_ = static_cast<const std::byte*>(source.data);
  receive_bytes_ = static_cast<size_t>(collective.receive.count * request_.element_bytes);
  if (is_on_device_) {
    if (source.device.index != gpu || collective.receive.device.index != gpu)
      throw sdk::Error(describe() + ": the buffers must be on this rank's GPU, number " + std::to_string(gpu));
    start_.record(caller_stream_);
  } else if (context.size() > 1) {
    staged_source_.emplace(pool, static_cast<size_t>(source.count * request_.element_bytes));
    staged_result_.emplace(pool, receive_bytes_);
    std::copy_n(source_, staged_source_->size(), staged_source_->host());
  }
}

// Suspends after each NCCL call, since its kernel is not on the stream until the communicator is ready again.
Task Work::enqueue() {
  const Stream& stream = context_->stream;
  if (is_on_device_) start_.block(stream.get());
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
    launch_collective(*context_, request_, staged_source_->device(), staged_result_->device());
    co_await std::suspend_always();
    staged_result_->download(stream);
  } else if (is_on_device_ && context_->size() > 1) {
    launch_collective(*context_, request_, source_, request_.receive);
    co_await std::suspend_always();
  } else if (is_on_device_) {
    stream.copy(request_.receive, source_, receive_bytes_);
  }
  end_.record(stream.get());
}

void Work::compare_metadata() {
  const GroupContext& context = *context_;
  if (signatures_ && !signatures_agree_ && signatures_->has_arrived()) {
    for (int member = 0; member < context.size(); ++member)
      request_.signature.expect_same(context.world_rank(context.rank), *signatures_->from(member),
                                     context.world_rank(member));
    signatures_agree_ = true;
  }
  if (counts_ && signatures_agree_ && !counts_agree_ && counts_->has_arrived()) {
    for (int sender = 0; sender < context.size(); ++sender) {
      for (int receiver = 0; receiver < context.size(); ++receiver)
        request_.signature.expect_count(context.world_rank(sender), counts_->from(sender)[receiver],
                                        context.world_rank(receiver), counts_->from(receiver)[context.size() + sender]);
    }
    counts_agree_ = true;
  }
}

// The end event is queried first, so that the work never counts as finished before its metadata has been compared.
bool Work::has_finished() {
  const bool has_ended = end_.is_complete();
  compare_metadata();
  return has_ended;
}

void Work::block_caller_stream() {
  end_.block(caller_stream_);
  blocks_caller_stream_ = true;
}

void Work::copy_result_to_host() const {
  const std::byte* result = staged_result_ ? staged_result_->host() : source_;
  if (!is_on_device_ && result != request_.receive) std::copy_n(result, receive_bytes_, request_.receive);
}

}  // namespace drawbar::communication
