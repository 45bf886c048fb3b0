// Weights are sharded too. Those of a unit are all-gathered when it is entered, and freed when it is left. Small
// parameters, and those of no unit, are persistent: they stay whole on every rank.
#include <optional>
#include <ranges>
#include <utility>

#include "sharding/common/sharded_gradients.hpp"
#include "unit_order.hpp"

namespace drawbar::sharding {
namespace {

struct WeightSettings : Settings {
  bool offloads_weights;
  int64_t persistence_threshold;
  int64_t most_prefetched;
};

// Parameters that are in the same units are gathered together, so they form one flat parameter.
struct UnitGrouping {
  std::vector<std::vector<int64_t>> flats;  // in the order of backward, with the persistent one last
  std::vector<std::vector<int64_t>> units;  // the units of each flat parameter but the last

  // Returns each unit once, in the order of the model's parameters.
  std::vector<int64_t> units_in_order() const {
    std::vector<int64_t> order;
    for (const int64_t unit : units | std::views::reverse | std::views::join) {
      if (std::ranges::count(order, unit) == 0) order.push_back(unit);
    }
    return order;
  }
};

UnitGrouping group_by_units(const drawbar_plan& plan, const drawbar_replicas& replicas, int64_t persistence_threshold) {
  std::map<int64_t, std::vector<int64_t>> units_of;
  for (int64_t unit = 0; unit < plan.unit_count; ++unit) {
    for (const int64_t parameter :
         std::span(plan.units[unit]->parameters, static_cast<size_t>(plan.units[unit]->parameter_count))) {
      if (plan.parameters[parameter]->count > persistence_threshold) units_of[parameter].push_back(unit);
    }
  }
  UnitGrouping grouping{{{}}, {{}}};
  for (const int64_t parameter : std::span(replicas.parameters, static_cast<size_t>(replicas.parameter_count))) {
    const auto flat =
        static_cast<size_t>(std::ranges::find(grouping.units, units_of[parameter]) - grouping.units.begin());
    if (flat == grouping.units.size()) {
      grouping.units.push_back(units_of[parameter]);
      grouping.flats.emplace_back();
    }
    grouping.flats[flat].push_back(parameter);
  }
  std::ranges::reverse(grouping.flats);
  std::ranges::reverse(grouping.units);
  grouping.units.pop_back();
  return grouping;
}

class ShardedWeights final : public ShardedGradients {
 public:
  static constexpr std::array options{
      bucket_option,
      offload_option,
      shard_size_option,
      sdk::flag("offload_weights", false, "keep this rank's shards of the weights in the CPU's memory"),
      sdk::integer("param_persistence_threshold", "100000", "[0, inf)",
                   "a parameter of at most this many elements stays whole"),
      sdk::integer("prefetch_bucket_size", "50000000", "[0, inf)",
                   "the next unit is gathered early, unless this is 0, or on a CPU less than its elements"),
  };
  static WeightSettings settings_from(const sdk::Options& given) {
    return {{given.integer("bucket_size"), given.flag("offload"), given.integer("shard_size")},
            given.flag("offload_weights"),
            given.integer("param_persistence_threshold"),
            given.integer("prefetch_bucket_size")};
  }

  ShardedWeights(const drawbar_plan& plan, const drawbar_replicas& replicas, const WeightSettings& settings)
      : ShardedWeights(plan, replicas, settings, group_by_units(plan, replicas, settings.persistence_threshold)) {}

  void unit_enter(int64_t unit, bool in_backward) {
    if (!handles_of_.contains(unit)) return;
    order_.enter(unit, in_backward);
    const std::vector<Handle*>& entered = handles_of_[unit];
    for (Handle* handle : entered) ++handle->use_count;

    // The all-gathers follow from the order of entries alone. That is the same on all replicas, but a replica that
    // enters a unit only for the others leaves it sooner.
    std::vector<Handle*> at_hand = kept_;
    const auto gather_missing = [&](int64_t of_unit) {
      for (Handle* handle : handles_of_[of_unit]) {
        if (std::ranges::count(at_hand, handle) == 0) gather(*at_hand.emplace_back(handle), of_unit);
      }
    };
    const std::optional<int64_t> next = order_.next();
    const bool gets_next = next && (next == unit || is_prefetched(*next));
    // A unit that backward has entered may be entered again at once, after its recomputation.
    std::vector<Handle*> to_keep = in_backward ? entered : std::vector<Handle*>();
    if (gets_next) std::ranges::copy(handles_of_[*next], std::back_inserter(to_keep));
    keep_only(std::move(to_keep));
    gather_missing(unit);
    if (gets_next) gather_missing(*next);
    // The reductions come after the all-gathers, since a transport may run all of them in one queue.
    if (in_backward && is_in_backward()) reduce_finished_units();
    for (Handle* handle : entered) {
      if (handle->use_count > 1) continue;
      wait_for_all_gather(*handle);
      for (const Fragment& whole : layout().fragments_in(handle->flat->span))
        host().restore_weight(whole.parameter, part_of(*handle->storage, whole.span, handle->flat->span.first));
    }
  }

  void unit_exit(int64_t unit) {
    if (!handles_of_.contains(unit)) return;
    for (Handle* handle : handles_of_[unit]) {
      if (--handle->use_count > 0) continue;
      withdraw(*handle->flat);
      free_if_idle(*handle);
    }
    // Wait for the prefetch too, so that no collective is in flight if the program ends here.
    for (Handle* handle : kept_) wait_for_all_gather(*handle);
  }

  void backward_end() override {
    order_.end_backward();
    keep_only({});
    BucketReducer::backward_end();
  }

  void publish() {
    order_.interrupt();
    keep_only({});
    publish_weights();
  }

 private:
  // The state of a flat parameter that is not persistent, like FSDP's FlatParamHandle.
  struct Handle {
    const FlatParameter* flat;
    std::vector<int64_t> units;
    int use_count = 0;
    std::optional<drawbar_buffer> storage{};
    std::vector<drawbar_ticket> tickets{};
  };

  ShardedWeights(const drawbar_plan& plan, const drawbar_replicas& replicas, const WeightSettings& settings,
                 const UnitGrouping& grouping)
      : ShardedGradients(
            plan, Layout(plan, Replicas(plan, replicas, settings.shard_size), settings.bucket_limit, grouping.flats),
            settings.offloads),
        plan_(&plan),
        most_prefetched_(settings.most_prefetched),
        order_(grouping.units_in_order()) {
    std::vector<size_t> bucket_counts{0};
    for (const std::vector<int64_t>& units : grouping.units) {
      const FlatParameter& flat = layout().flats()[handles_.size()];
      handles_.push_back({&flat, units});
      bucket_counts.push_back(flat.buckets.size());
      for (const int64_t unit : units) handles_of_[unit].push_back(&handles_.back());
      const drawbar_buffer storage = place_weights(flat);
      claim_flat(flat, storage, settings.offloads_weights ? DRAWBAR_MEMORY_OFFLOADED_WEIGHTS : DRAWBAR_MEMORY_DEVICE);
      withdraw(flat);
      host().release(storage);
    }
    place_and_claim_persistent_weights();
    std::ranges::sort(bucket_counts);
    usual_bucket_count_ = bucket_counts[bucket_counts.size() / 2];
    // This holds even if this instance shards nothing, since another may all-gather the units' frozen weights.
    if (plan.unit_count > 0) stop_following_gradients();
  }

  // A usual unit's reduction runs whole beside the next unit's backward. A larger one, such as the head's, has no more
  // buckets in flight than that.
  void reduce_finished_units() {
    std::vector<Span> buckets;
    for (const Handle& handle : handles_) {
      const auto is_finished = [&](int64_t unit) { return order_.is_finished(unit); };
      if (!is_processed(handle.flat->buckets[0]) && std::ranges::all_of(handle.units, is_finished))
        std::ranges::copy(handle.flat->buckets, std::back_inserter(buckets));
    }
    if (!buckets.empty()) process_now(buckets, usual_bucket_count_);
  }

  // A CPU does the copying of an all-gather itself, so there a large unit is not worth its memory.
  bool is_prefetched(int64_t unit) const {
    int64_t elements = 0;
    for (const Handle* handle : handles_of_.at(unit)) elements += handle->flat->span.count;
    return plan_->device.type == DRAWBAR_CPU ? elements <= most_prefetched_ : most_prefetched_ > 0;
  }

  void keep_only(std::vector<Handle*> handles) {
    for (Handle* handle : std::exchange(kept_, std::move(handles))) free_if_idle(*handle);
  }

  void gather(Handle& handle, int64_t unit) {
    const Span span = handle.flat->span;
    const drawbar_buffer storage = host().allocate(types().weight, span.count, DRAWBAR_MEMORY_DEVICE);
    for (const Span bucket : handle.flat->buckets) {
      const std::string tag =
          std::string("unit ") + plan_->units[unit]->name + ", from element " + std::to_string(bucket.first);
      handle.tickets.push_back(start_all_gather(bucket, part_of(storage, bucket, span.first), tag));
    }
    if (!handle.storage) return void(handle.storage = storage);
    // This replica has the weights in use already, and takes part only because another may not.
    wait_for_all_gather(handle);
    host().release(storage);
  }

  void wait_for_all_gather(Handle& handle) {
    for (const drawbar_ticket ticket : std::exchange(handle.tickets, {}))
      host().wait(replicas().within.weight_channel, ticket);
  }

  void withdraw(const FlatParameter& flat) const {
    for (const Fragment& whole : layout().fragments_in(flat.span)) host().withdraw_weight(whole.parameter);
  }

  void free_if_idle(Handle& handle) {
    if (!handle.storage || handle.use_count > 0 || std::ranges::count(kept_, &handle) > 0) return;
    wait_for_all_gather(handle);
    host().release(*std::exchange(handle.storage, std::nullopt));
  }

  const drawbar_plan* plan_;
  int64_t most_prefetched_;
  UnitOrder order_;
  std::deque<Handle> handles_;
  std::map<int64_t, std::vector<Handle*>> handles_of_;  // keyed by unit
  std::vector<Handle*> kept_;                           // these are gathered for the next entry, on all replicas
  size_t usual_bucket_count_ = 0;
};

struct Zero3 : BucketedPlugin<ShardedWeights> {
  static constexpr sdk::About about{"zero3", DRAWBAR_VERSION,
                                    "ZeRO stage 3: optimizer state, gradients and weights are sharded",
                                    DRAWBAR_SHARDING_TAKES_FROZEN};
  using BucketedPlugin::BucketedPlugin;

  void unit_enter(int64_t unit, bool in_backward) {
    for (ShardedWeights& strategy : strategies()) strategy.unit_enter(unit, in_backward);
  }
  void unit_exit(int64_t unit) {
    for (ShardedWeights& strategy : strategies()) strategy.unit_exit(unit);
  }
};

}  // namespace
}  // namespace drawbar::sharding

DRAWBAR_EXPORT(drawbar::sdk::sharding<drawbar::sharding::Zero3>)
