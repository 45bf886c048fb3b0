#include "bucket_reducer.hpp"

#include <utility>

namespace drawbar::sharding {
namespace {

// Bounds the memory of reductions in flight.
constexpr size_t max_in_flight = 3;

std::string tag_for(const char* what, Span bucket) { return what + (" from element " + std::to_string(bucket.first)); }

}  // namespace

BucketReducer::BucketReducer(const drawbar_plan& plan, Layout layout, bool offloads)
    : host_(plan),
      types_(plan.types),
      layout_(std::move(layout)),
      offloads_(offloads),
      is_on_gpu_(plan.device.type != DRAWBAR_CPU),
      arrived_(static_cast<size_t>(plan.parameter_count)) {}

drawbar_buffer BucketReducer::place_weights(const FlatParameter& flat) const {
  const drawbar_buffer storage = host_.zeros(types_->weight, flat.span.count, DRAWBAR_MEMORY_DEVICE);
  for (const Fragment& whole : layout_.fragments_in(flat.span))
    host_.place_weight(whole.parameter, part_of(storage, whole.span, flat.span.first));
  return storage;
}

void BucketReducer::backward_begin(bool first, bool last) {
  is_in_backward_ = true;
  first_ = first;
  last_ = last;
  arrived_.assign(arrived_.size(), false);
  ready_parameters_ = 0;
  next_bucket_ = 0;
  processed_early_.clear();
}

void BucketReducer::gradient_ready(int64_t parameter) {
  arrived_[static_cast<size_t>(parameter)] = true;
  const std::vector<Fragment>& order = layout_.parameters();
  while (ready_parameters_ < order.size() && arrived_[static_cast<size_t>(order[ready_parameters_].parameter)]) {
    ++ready_parameters_;
  }
  process_ready();
}

void BucketReducer::process_ready() {
  if (is_on_gpu_) {
    while (is_next_bucket_ready()) process_next();
    return;
  }
  // Further gradients stay with the host until a reduction has finished, so backward never waits for another rank.
  while (true) {
    while (!in_flight_.empty() && host_.test(in_flight_.front().channel, in_flight_.front().ticket)) finish_oldest();
    if (in_flight_.size() >= max_in_flight || !is_next_bucket_ready()) return;
    process_next();
  }
}

// On a GPU, waiting for the oldest reduction blocks only the stream. So all ranks launch collectives in the same order,
// however far the CPU has run ahead.
void BucketReducer::process_next() {
  const Span bucket = layout_.buckets()[next_bucket_++];
  if (is_processed(bucket)) return;
  while (in_flight_.size() >= max_in_flight) finish_oldest();
  process(bucket);
}

void BucketReducer::process_now(const std::vector<Span>& buckets, size_t most_in_flight) {
  while (!in_flight_.empty()) finish_oldest();
  for (const Span bucket : buckets) {
    while (in_flight_.size() == std::max(max_in_flight, most_in_flight)) finish_oldest();
    processed_early_.insert(bucket.first);
    process(bucket);
  }
}

void BucketReducer::backward_end() {
  is_in_backward_ = false;
  while (next_bucket_ < layout_.buckets().size()) process_next();
  while (!in_flight_.empty()) finish_oldest();
}

bool BucketReducer::is_next_bucket_ready() const {
  if (!follows_gradients_ || next_bucket_ == layout_.buckets().size()) return false;
  return ready_parameters_ == layout_.parameters().size() ||
         layout_.parameters()[ready_parameters_].span.first >= layout_.buckets()[next_bucket_].end();
}

void BucketReducer::finish_oldest() {
  const Reduction oldest = std::move(in_flight_.front());
  in_flight_.pop_front();
  host_.wait(oldest.channel, oldest.ticket);
  oldest.finish();
}

void BucketReducer::take_gradients(Span bucket, drawbar_buffer to, bool add) {
  for (const Fragment& fragment : layout_.fragments_in(bucket)) {
    const drawbar_buffer target = drawbar_subrange(to, fragment.span.first - bucket.first, fragment.span.count);
    host_.read_gradient(fragment.parameter, fragment.offset, target, add);
    if (fragment.ends_parameter) host_.drop_gradient(fragment.parameter);
  }
}

void BucketReducer::reduce(Span bucket, drawbar_buffer from, drawbar_buffer to, bool add,
                           std::function<void()> finish) {
  const bool converts = from.type != types_->reduction;
  const drawbar_buffer sent = converts ? host_.allocate(types_->reduction, from.count, DRAWBAR_MEMORY_EXCHANGE) : from;
  if (converts) host_.copy(sent, from);

  const bool scatters = to.count < from.count;
  const Span shard = layout_.own_shard(bucket);
  drawbar_buffer sum = scatters ? drawbar_subrange(sent, shard.first - bucket.first, shard.count) : sent;
  if (scatters && !add && to.type == sent.type && !offloads_) sum = to;
  drawbar_channel* const channel = replicas().within.gradient_channel;
  const drawbar_ticket ticket = host_.start(channel, scatters ? DRAWBAR_REDUCE_SCATTER : DRAWBAR_ALL_REDUCE,
                                            tag_for("gradients", bucket), sent, sum);
  in_flight_.push_back({channel, ticket, [=, this, finish = std::move(finish)] {
                          if (sum.data != to.data) host_.copy(to, sum, add);
                          if (converts) host_.release(sent);
                          if (finish) finish();
                        }});
}

// The bucket keeps its place at the front of the queue, so all ranks start these in the order of the buckets.
void BucketReducer::reduce_across(Span bucket, drawbar_buffer shard) {
  const Span updated = layout_.updated_part(bucket);
  const int64_t origin = layout_.own_shard(bucket).first;
  const drawbar_buffer sent = host_.allocate(types_->reduction, shard.count, DRAWBAR_MEMORY_EXCHANGE);
  host_.copy(sent, shard);
  drawbar_channel* const channel = replicas().across.gradient_channel;
  const drawbar_ticket ticket = host_.start(channel, DRAWBAR_REDUCE_SCATTER, tag_for("gradients across groups", bucket),
                                            sent, part_of(sent, updated, origin));
  in_flight_.push_front({channel, ticket, [=, this] {
                           host_.copy(part_of(shard, updated, origin), part_of(sent, updated, origin));
                           host_.release(sent);
                         }});
}

void BucketReducer::claim_shard(Span bucket, drawbar_buffer whole, drawbar_buffer gradient, int32_t weight_memory) {
  const Span shard = layout_.own_shard(bucket);
  drawbar_buffer weights = part_of(whole, shard, bucket.first);
  if (bucket.first < layout_.flats().back().span.first) {
    const drawbar_buffer copy = copied_shards_[bucket.first] =
        host_.allocate(types_->weight, shard.count, weight_memory);
    host_.copy(copy, std::exchange(weights, copy));
    has_offloaded_weights_ = weight_memory != DRAWBAR_MEMORY_DEVICE;
    for (const Fragment& fragment : layout_.fragments_in(replicas().is_hybrid() ? shard : Span()))
      host_.claim_copy(fragment.parameter, fragment.offset, part_of(copy, fragment.span, shard.first));
  }
  for (const Fragment& fragment : layout_.fragments_in(layout_.updated_part(bucket)))
    host_.claim(fragment.parameter, fragment.offset, true, part_of(weights, fragment.span, shard.first),
                gradient.count > 0 ? part_of(gradient, fragment.span, shard.first) : gradient);
}

drawbar_ticket BucketReducer::start_all_gather(Span bucket, drawbar_buffer whole, const std::string& tag) const {
  const drawbar_buffer own = part_of(whole, layout_.own_shard(bucket), bucket.first);
  if (const auto copy = copied_shards_.find(bucket.first); copy != copied_shards_.end()) host_.copy(own, copy->second);
  return host_.start(replicas().within.weight_channel, DRAWBAR_ALL_GATHER, tag, own, whole);
}

// An offloaded shard passes through the device, one at a time.
void BucketReducer::gather_across() const {
  drawbar_channel* const channel = replicas().across.weight_channel;
  std::vector<drawbar_ticket> tickets;
  for (const Span bucket : layout_.buckets()) {
    const Span shard = layout_.own_shard(bucket);
    const auto own_part = [&](drawbar_buffer all) { return part_of(all, layout_.updated_part(bucket), shard.first); };
    const auto start = [&](drawbar_buffer all) {
      return host_.start(channel, DRAWBAR_ALL_GATHER, tag_for("weights across groups", bucket), own_part(all), all);
    };
    const auto copy = copied_shards_.find(bucket.first);
    if (copy == copied_shards_.end() || !has_offloaded_weights_) {
      tickets.push_back(start(copy == copied_shards_.end() ? persistent_weights(shard) : copy->second));
      continue;
    }
    const drawbar_buffer staged = host_.allocate(types_->weight, shard.count, DRAWBAR_MEMORY_DEVICE);
    host_.copy(own_part(staged), own_part(copy->second));
    host_.wait(channel, start(staged));
    host_.copy(copy->second, staged);
    host_.release(staged);
  }
  for (const drawbar_ticket ticket : tickets) host_.wait(channel, ticket);
}

void BucketReducer::publish_weights() const {
  if (replicas().is_hybrid()) gather_across();
  std::vector<drawbar_ticket> tickets;
  for (const Span bucket : layout_.flats().back().buckets)
    tickets.push_back(start_all_gather(bucket, persistent_weights(bucket), tag_for("weights", bucket)));
  for (const drawbar_ticket ticket : tickets) host_.wait(replicas().within.weight_channel, ticket);
}

}  // namespace drawbar::sharding
