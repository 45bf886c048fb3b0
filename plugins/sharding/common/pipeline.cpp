#include "pipeline.hpp"

#include <utility>

namespace drawbar::sharding {
namespace {

// Bounds the memory in reductions. Further gradients stay with the host until there is room. A GPU runs so far behind
// the events that there never would be, and its own queue is the bound.
size_t most_under_way_on(drawbar_device device) { return device.type == DRAWBAR_CPU ? 3 : SIZE_MAX; }

std::string tag_for(const char* what, Span bucket) { return what + (" from element " + std::to_string(bucket.first)); }

}  // namespace

Pipeline::Pipeline(const drawbar_plan& plan, const drawbar_replicas& replicas, Layout layout, bool offloads)
    : host_(plan),
      types_(plan.types),
      replicas_(&replicas),
      layout_(std::move(layout)),
      offloads_(offloads),
      most_under_way_(most_under_way_on(plan.device)),
      arrived_(static_cast<size_t>(plan.parameter_count)) {}

drawbar_buffer Pipeline::place_weights(const Section& section) const {
  const drawbar_buffer homes = host_.zeros(types_->weight, section.span.count, DRAWBAR_MEMORY_DEVICE);
  for (const Piece& whole : layout_.pieces_in(section.span))
    host_.place_weight(whole.parameter, part_of(homes, whole.span, section.span.first));
  return homes;
}

void Pipeline::backward_begin(bool first, bool last) {
  first_ = first;
  last_ = last;
  arrived_.assign(arrived_.size(), false);
  ready_parameters_ = 0;
  next_bucket_ = 0;
}

void Pipeline::gradient_ready(int64_t parameter) {
  arrived_[static_cast<size_t>(parameter)] = true;
  const std::vector<Piece>& order = layout_.parameters();
  while (ready_parameters_ < order.size() && arrived_[static_cast<size_t>(order[ready_parameters_].parameter)]) {
    ++ready_parameters_;
  }
  while (true) {
    while (!under_way_.empty() && host_.test(replicas_->gradient_channel, under_way_.front().ticket)) finish_oldest();
    if (under_way_.size() == most_under_way_ || !is_next_bucket_ready()) return;
    process(layout_.buckets()[next_bucket_++]);
  }
}

void Pipeline::backward_end() {
  while (next_bucket_ < layout_.buckets().size()) {
    if (under_way_.size() == most_under_way_) finish_oldest();
    process(layout_.buckets()[next_bucket_++]);
  }
  while (!under_way_.empty()) finish_oldest();
}

bool Pipeline::is_next_bucket_ready() const {
  if (next_bucket_ == layout_.buckets().size()) return false;
  return ready_parameters_ == layout_.parameters().size() ||
         layout_.parameters()[ready_parameters_].span.first >= layout_.buckets()[next_bucket_].end();
}

void Pipeline::finish_oldest() {
  host_.wait(replicas_->gradient_channel, under_way_.front().ticket);
  under_way_.front().finish();
  under_way_.pop_front();
}

void Pipeline::take_gradients(Span bucket, drawbar_buffer to, bool add) {
  for (const Piece& piece : layout_.pieces_in(bucket)) {
    const drawbar_buffer target = drawbar_subrange(to, piece.span.first - bucket.first, piece.span.count);
    host_.read_gradient(piece.parameter, piece.offset, target, add);
    if (piece.ends_parameter) host_.drop_gradient(piece.parameter);
  }
}

void Pipeline::reduce(Span bucket, drawbar_buffer from, drawbar_buffer to, bool add, std::function<void()> finish) {
  const bool converts = from.type != types_->reduction;
  const drawbar_buffer sent = converts ? host_.allocate(types_->reduction, from.count, DRAWBAR_MEMORY_EXCHANGE) : from;
  if (converts) host_.copy(sent, from);

  const bool scatters = to.count < from.count;
  const Span shard = layout_.own_shard(bucket);
  drawbar_buffer sum = scatters ? drawbar_subrange(sent, shard.first - bucket.first, shard.count) : sent;
  if (scatters && !add && to.type == sent.type && to.device.type == sent.device.type) sum = to;
  const drawbar_ticket ticket =
      host_.start(replicas_->gradient_channel, scatters ? DRAWBAR_REDUCE_SCATTER : DRAWBAR_ALL_REDUCE,
                  tag_for("gradients", bucket), sent, sum);
  under_way_.push_back({ticket, [=, this, finish = std::move(finish)] {
                          if (sum.data != to.data) host_.copy(to, sum, add);
                          if (converts) host_.release(sent);
                          if (finish) finish();
                        }});
}

void Pipeline::claim_shard(Span bucket, drawbar_buffer whole, drawbar_buffer gradient) {
  const Span shard = layout_.own_shard(bucket);
  drawbar_buffer weights = part_of(whole, shard, bucket.first);
  if (bucket.first < layout_.sections().back().span.first) {
    const drawbar_buffer copy = copied_shards_[bucket.first] =
        host_.allocate(types_->weight, shard.count, claim_memory());
    host_.copy(copy, std::exchange(weights, copy));
  }
  for (const Piece& piece : layout_.pieces_in(shard))
    host_.claim(piece.parameter, piece.offset, true, part_of(weights, piece.span, shard.first),
                part_of(gradient, piece.span, shard.first));
}

drawbar_ticket Pipeline::start_gathering(Span bucket, drawbar_buffer whole, const std::string& tag) const {
  const drawbar_buffer own = part_of(whole, layout_.own_shard(bucket), bucket.first);
  if (const auto copy = copied_shards_.find(bucket.first); copy != copied_shards_.end()) host_.copy(own, copy->second);
  return host_.start(replicas_->weight_channel, DRAWBAR_ALL_GATHER, tag, own, whole);
}

void Pipeline::gather_resident_weights() const {
  std::vector<drawbar_ticket> tickets;
  for (const Span bucket : layout_.sections().back().buckets)
    tickets.push_back(start_gathering(bucket, resident(bucket), tag_for("weights", bucket)));
  for (const drawbar_ticket ticket : tickets) host_.wait(replicas_->weight_channel, ticket);
}

}  // namespace drawbar::sharding
