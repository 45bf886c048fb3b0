// Weights are sharded too. Those of a unit are gathered when it is entered, and freed when it is left. Small ones, and
// those of no unit, stay resident.
#include <optional>
#include <utility>

#include "sharding/common/sharded_gradients.hpp"

namespace drawbar::sharding {
namespace {

struct WeightTuning : Tuning {
  int64_t largest_resident;
  int64_t prefetch_limit;
};

// Parameters that are in the same units are gathered together, so they form a section.
struct Sorting {
  std::vector<std::vector<int64_t>>
      sections;  // the one that backward reaches first comes first, and the resident one last
  std::vector<std::vector<int64_t>> units;  // of each section but the last
};

Sorting sort_by_units(const drawbar_plan& plan, const drawbar_replicas& replicas, int64_t largest_resident) {
  std::map<int64_t, std::vector<int64_t>> units_of;
  for (int64_t unit = 0; unit < plan.unit_count; ++unit) {
    for (const int64_t parameter :
         std::span(plan.units[unit]->parameters, static_cast<size_t>(plan.units[unit]->parameter_count))) {
      if (plan.parameters[parameter]->count > largest_resident) units_of[parameter].push_back(unit);
    }
  }
  Sorting sorting{{{}}, {{}}};
  for (const int64_t parameter : std::span(replicas.parameters, static_cast<size_t>(replicas.parameter_count))) {
    const auto section =
        static_cast<size_t>(std::ranges::find(sorting.units, units_of[parameter]) - sorting.units.begin());
    if (section == sorting.units.size()) {
      sorting.units.push_back(units_of[parameter]);
      sorting.sections.emplace_back();
    }
    sorting.sections[section].push_back(parameter);
  }
  std::ranges::reverse(sorting.sections);
  std::ranges::reverse(sorting.units);
  sorting.units.pop_back();
  return sorting;
}

class ShardedWeights final : public ShardedGradients {
 public:
  static constexpr std::array options{
      bucket_option,
      offload_option,
      sdk::integer("param_persistence_threshold", "100000", "[0, inf)",
                   "a parameter of at most this many elements stays whole"),
      sdk::integer("prefetch_bucket_size", "50000000", "[0, inf)",
                   "the next unit is gathered early if it has at most this many elements"),
  };
  static WeightTuning tuning_from(const sdk::Options& given) {
    return {{given.integer("bucket_size"), given.flag("offload")},
            given.integer("param_persistence_threshold"),
            given.integer("prefetch_bucket_size")};
  }

  ShardedWeights(const drawbar_plan& plan, const drawbar_replicas& replicas, const WeightTuning& tuning)
      : ShardedWeights(plan, replicas, tuning, sort_by_units(plan, replicas, tuning.largest_resident)) {}

  void unit_enter(int64_t unit, bool in_backward) {
    if (!parts_of_.contains(unit)) return;
    const Visit visit{unit, in_backward};
    if (latest_) next_after_[*latest_] = unit;
    latest_ = visit;
    for (Part* part : parts_of_[unit]) ++part->users;
    expect(next_after_.contains(visit) ? parts_of_[next_after_[visit]] : std::vector<Part*>());

    for (Part* part : parts_of_[unit]) gather(*part, unit);
    for (Part* part : expected_) gather(*part, next_after_[visit]);
    for (Part* part : parts_of_[unit]) {
      if (part->users > 1) continue;
      finish_gathering(*part);
      for (const Piece& whole : layout().pieces_in(part->section->span))
        host().restore_weight(whole.parameter, part_of(*part->homes, whole.span, part->section->span.first));
    }
  }

  void unit_exit(int64_t unit) {
    if (!parts_of_.contains(unit)) return;
    for (Part* part : parts_of_[unit]) {
      if (--part->users > 0) continue;
      withdraw(*part->section);
      free_if_idle(*part);
    }
    // So nothing is under way if the program ends here.
    for (Part* part : expected_) finish_gathering(*part);
  }

  void backward_end() override {
    forget_the_pass();
    // A rank that still wants a unit meets this, and gets an error that names the unit.
    if (!parts_.empty()) {
      drawbar_channel* channel = replicas().weight_channel;
      host().wait(channel, host().start(channel, DRAWBAR_BARRIER, "the end of backward", {}, {}));
    }
    Pipeline::backward_end();
  }

  void publish() {
    forget_the_pass();
    gather_resident_weights();
  }

 private:
  // A section that is not resident.
  struct Part {
    const Section* section;
    int users = 0;
    std::optional<drawbar_buffer> homes{};
    std::vector<drawbar_ticket> tickets{};
  };
  using Visit = std::pair<int64_t, bool>;

  ShardedWeights(const drawbar_plan& plan, const drawbar_replicas& replicas, const WeightTuning& tuning,
                 const Sorting& sorting)
      : ShardedGradients(plan, replicas, Layout(plan, replicas, tuning.bucket_limit, sorting.sections),
                         tuning.offloads),
        plan_(&plan),
        prefetch_limit_(tuning.prefetch_limit) {
    for (const std::vector<int64_t>& units : sorting.units) {
      const Section& section = layout().sections()[parts_.size()];
      parts_.push_back({&section});
      for (const int64_t unit : units) parts_of_[unit].push_back(&parts_.back());
      const drawbar_buffer homes = place_weights(section);
      claim_section(section, homes);
      withdraw(section);
      host().release(homes);
    }
    place_and_claim_resident_weights();
  }

  // What came next the last time is gathered meanwhile, or kept. All replicas have seen the same, so they guess alike.
  void expect(std::vector<Part*> parts) {
    int64_t count = 0;
    std::erase_if(parts, [&](const Part* part) {
      return !part->homes && part->users == 0 && (count += part->section->span.count) > prefetch_limit_;
    });
    for (Part* part : std::exchange(expected_, std::move(parts))) free_if_idle(*part);
  }

  void forget_the_pass() {
    latest_.reset();
    expect({});
  }

  void gather(Part& part, int64_t unit) {
    if (part.homes) return;
    const Span span = part.section->span;
    part.homes = host().allocate(types().weight, span.count, DRAWBAR_MEMORY_DEVICE);
    for (const Span bucket : part.section->buckets) {
      const std::string tag =
          std::string("unit ") + plan_->units[unit]->name + ", from element " + std::to_string(bucket.first);
      part.tickets.push_back(start_gathering(bucket, part_of(*part.homes, bucket, span.first), tag));
    }
  }

  void finish_gathering(Part& part) const {
    for (const drawbar_ticket ticket : std::exchange(part.tickets, {})) host().wait(replicas().weight_channel, ticket);
  }

  void withdraw(const Section& section) const {
    for (const Piece& whole : layout().pieces_in(section.span)) host().withdraw_weight(whole.parameter);
  }

  void free_if_idle(Part& part) const {
    if (!part.homes || part.users > 0 || std::ranges::count(expected_, &part) > 0) return;
    finish_gathering(part);
    host().release(*std::exchange(part.homes, std::nullopt));
  }

  const drawbar_plan* plan_;
  int64_t prefetch_limit_;
  std::deque<Part> parts_;
  std::map<int64_t, std::vector<Part*>> parts_of_;  // by unit
  std::optional<Visit> latest_;
  std::map<Visit, int64_t> next_after_;
  std::vector<Part*> expected_;
};

struct Zero3 : Bucketed<ShardedWeights> {
  static constexpr sdk::About about{"zero3", DRAWBAR_VERSION,
                                    "ZeRO stage 3: optimizer state, gradients and weights are sharded"};
  using Bucketed::Bucketed;

  void unit_enter(int64_t unit, bool in_backward) {
    for (ShardedWeights& set : sets()) set.unit_enter(unit, in_backward);
  }
  void unit_exit(int64_t unit) {
    for (ShardedWeights& set : sets()) set.unit_exit(unit);
  }
};

}  // namespace
}  // namespace drawbar::sharding

DRAWBAR_EXPORT(drawbar::sdk::sharding<drawbar::sharding::Zero3>)
