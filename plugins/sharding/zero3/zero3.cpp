// Weights are sharded too. Those of a unit are all-gathered when it is entered, and freed when it is left. Small
// parameters, and those of no unit, are persistent: they stay whole on every rank.
#include <optional>
#include <utility>

#include "sharding/common/sharded_gradients.hpp"

namespace drawbar::sharding {
namespace {

struct WeightSettings : Settings {
  int64_t persistence_threshold;
  int64_t prefetch_limit;
};

// Parameters that are in the same units are gathered together, so they form one flat parameter.
struct UnitGrouping {
  std::vector<std::vector<int64_t>> flats;  // in the order of backward, with the persistent one last
  std::vector<std::vector<int64_t>> units;  // the units of each flat parameter but the last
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
      sdk::integer("param_persistence_threshold", "100000", "[0, inf)",
                   "a parameter of at most this many elements stays whole"),
      sdk::integer(
          "prefetch_bucket_size", "50000000", "[0, inf)",
          "the next unit is gathered early if it has at most this many elements, or on a GPU unless this is 0"),
  };
  static WeightSettings settings_from(const sdk::Options& given) {
    return {{given.integer("bucket_size"), given.flag("offload")},
            given.integer("param_persistence_threshold"),
            given.integer("prefetch_bucket_size")};
  }

  ShardedWeights(const drawbar_plan& plan, const drawbar_replicas& replicas, const WeightSettings& settings)
      : ShardedWeights(plan, replicas, settings, group_by_units(plan, replicas, settings.persistence_threshold)) {}

  void unit_enter(int64_t unit, bool in_backward) {
    if (!handles_of_.contains(unit)) return;
    if (in_backward && is_on_gpu()) reduce_finished_units(unit);
    const UnitEntry entry{unit, in_backward};
    if (latest_entry_) next_unit_[*latest_entry_] = unit;
    latest_entry_ = entry;
    for (Handle* handle : handles_of_[unit]) ++handle->use_count;

    // The all-gathers follow from the order of entries alone. That is the same on all replicas, but a replica that
    // enters a unit only for the others leaves it sooner.
    std::vector<Handle*> at_hand = prefetched_;
    const auto gather_missing = [&](const std::vector<Handle*>& handles, int64_t of_unit) {
      for (Handle* handle : handles) {
        if (std::ranges::count(at_hand, handle) == 0) gather(*at_hand.emplace_back(handle), of_unit);
      }
    };
    choose_prefetched(next_unit_.contains(entry) ? handles_of_[next_unit_[entry]] : std::vector<Handle*>(),
                      handles_of_[unit]);
    gather_missing(handles_of_[unit], unit);
    if (!prefetched_.empty()) gather_missing(prefetched_, next_unit_[entry]);
    for (Handle* handle : handles_of_[unit]) {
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
    for (Handle* handle : prefetched_) wait_for_all_gather(*handle);
  }

  void backward_end() override {
    reset_prefetch();
    // A backward that only reduces late gradients enters no unit, and must not reset the counts.
    if (std::ranges::any_of(handles_, &Handle::backward_entries)) {
      for (Handle& handle : handles_) handle.earlier_backward_entries = std::exchange(handle.backward_entries, 0);
    }
    BucketReducer::backward_end();
  }

  void publish() {
    reset_prefetch();
    gather_persistent_weights();
  }

 private:
  // The state of a flat parameter that is not persistent, like FSDP's FlatParamHandle.
  struct Handle {
    const FlatParameter* flat;
    int use_count = 0;
    int backward_entries = 0;
    int earlier_backward_entries = 1;  // the count in the previous backward
    std::optional<drawbar_buffer> storage{};
    std::vector<drawbar_ticket> tickets{};
  };
  using UnitEntry = std::pair<int64_t, bool>;  // the unit, and whether in backward

  ShardedWeights(const drawbar_plan& plan, const drawbar_replicas& replicas, const WeightSettings& settings,
                 const UnitGrouping& grouping)
      : ShardedGradients(plan, replicas, Layout(plan, replicas, settings.bucket_limit, grouping.flats),
                         settings.offloads),
        plan_(&plan),
        prefetch_limit_(is_on_gpu() && settings.prefetch_limit > 0 ? INT64_MAX : settings.prefetch_limit) {
    for (const std::vector<int64_t>& units : grouping.units) {
      const FlatParameter& flat = layout().flats()[handles_.size()];
      handles_.push_back({&flat});
      for (const int64_t unit : units) handles_of_[unit].push_back(&handles_.back());
      const drawbar_buffer storage = place_weights(flat);
      claim_flat(flat, storage);
      withdraw(flat);
      host().release(storage);
    }
    place_and_claim_persistent_weights();
    // This holds even if this instance shards nothing, since another may all-gather the units' frozen weights.
    if (is_on_gpu() && plan.unit_count > 0) stop_following_gradients();
  }

  // NCCL needs all-gathers and reductions in the same order on all ranks. The ranks run the same units but may get
  // different gradients, so entering a unit is what starts the reductions. The host keeps a gradient that comes later.
  void reduce_finished_units(int64_t entered) {
    for (Handle* handle : handles_of_[entered]) ++handle->backward_entries;
    for (const Handle& handle : handles_) {
      const bool is_entered = std::ranges::count(handles_of_[entered], &handle) > 0;
      if (!is_in_backward() || is_entered || handle.use_count > 0 ||
          handle.backward_entries < handle.earlier_backward_entries)
        return;
      process_up_to(handle.flat->span.end());
    }
  }

  // Picks which weights to prefetch, or to keep gathered, from the unit that came next in the previous pass. All
  // replicas have seen the same order, so they pick the same.
  void choose_prefetched(std::vector<Handle*> handles, const std::vector<Handle*>& entered) {
    int64_t count = 0;
    std::erase_if(handles, [&](const Handle* handle) {
      const bool is_kept = std::ranges::count(prefetched_, handle) + std::ranges::count(entered, handle) > 0;
      return !is_kept && (count += handle->flat->span.count) > prefetch_limit_;
    });
    for (Handle* handle : std::exchange(prefetched_, std::move(handles))) free_if_idle(*handle);
  }

  void reset_prefetch() {
    latest_entry_.reset();
    choose_prefetched({}, {});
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

  // The ranks are in sync after each wait, so pending reductions can finish then. Otherwise gradients would pile up.
  void wait_for_all_gather(Handle& handle) {
    for (const drawbar_ticket ticket : std::exchange(handle.tickets, {})) {
      host().wait(replicas().weight_channel, ticket);
      if (is_in_backward()) process_ready();
    }
  }

  void withdraw(const FlatParameter& flat) const {
    for (const Fragment& whole : layout().fragments_in(flat.span)) host().withdraw_weight(whole.parameter);
  }

  void free_if_idle(Handle& handle) {
    if (!handle.storage || handle.use_count > 0 || std::ranges::count(prefetched_, &handle) > 0) return;
    wait_for_all_gather(handle);
    host().release(*std::exchange(handle.storage, std::nullopt));
  }

  const drawbar_plan* plan_;
  int64_t prefetch_limit_;
  std::deque<Handle> handles_;
  std::map<int64_t, std::vector<Handle*>> handles_of_;  // keyed by unit
  std::optional<UnitEntry> latest_entry_;
  std::map<UnitEntry, int64_t> next_unit_;
  std::vector<Handle*> prefetched_;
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
