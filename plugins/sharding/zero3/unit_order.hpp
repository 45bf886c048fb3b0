// Follows the order in which units are entered, to tell which comes next and which ones backward has finished.
//
// It uses the entries alone, since only those are the same on all ranks. So all ranks start their all-gathers and
// reductions in one order, as NCCL needs, whatever gradients each has. A wrong guess changes no result: it costs a
// needless all-gather, or leaves a late gradient with the host for a further reduction.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

namespace drawbar::sharding {

class UnitOrder {
 public:
  // `units` are in the order of the model's parameters, which is the guess for a first forward.
  explicit UnitOrder(const std::vector<int64_t>& units) {
    for (size_t i = 0; i < units.size(); ++i) {
      histories_[units[i]] = {};
      if (i > 0) successors_[{units[i - 1], false}] = units[i];
    }
  }

  void enter(int64_t unit, bool in_backward) {
    const Entry entry{unit, in_backward};
    // Reentrant checkpointing enters a unit twice in a row: to recompute it, and for its gradients.
    if (in_backward && latest_ == entry) return;
    if (latest_) successors_[*latest_] = unit;
    latest_ = entry;
    History& history = histories_.at(unit);
    ++(in_backward ? history.backwards : history.forwards);
    if (!in_backward) history.forward_time = ++time_;
  }

  // Returns the unit that followed the latest entry last time. A first backward is taken to reverse the forward.
  std::optional<int64_t> next() const {
    const Entry latest = latest_.value();
    if (const auto known = successors_.find(latest); known != successors_.end()) return known->second;
    std::optional<int64_t> before;
    int64_t time_before = 0;
    for (const auto& [unit, history] : histories_) {
      if (!latest.second || history.forward_time <= time_before || !ran_before(unit, latest.first)) continue;
      before = unit;
      time_before = history.forward_time;
    }
    return before;
  }

  // Autograd runs from the latest operation to the earliest. So it has left a unit once it enters one that ran earlier.
  // A model that runs twice for one loss comes back to its units, as often as in the previous backward.
  bool is_finished(int64_t unit) const {
    const History& history = histories_.at(unit);
    return history.backwards >= std::max<int64_t>(1, std::min(history.earlier_backwards, history.forwards)) &&
           ran_before(latest_.value().first, unit);
  }

  void end_backward() {
    if (latest_ && latest_->second) successors_[*latest_] = std::nullopt;
    latest_.reset();
    // A backward that only reduces late gradients enters no unit, and says nothing about the next.
    if (std::ranges::none_of(histories_, [](const auto& one) { return one.second.backwards > 0; })) return;
    for (auto& [unit, history] : histories_) history = {history.forward_time, 0, 0, history.backwards};
  }

  // The next entry is not the successor of the latest.
  void interrupt() { latest_.reset(); }

 private:
  using Entry = std::pair<int64_t, bool>;  // the unit, and whether in backward

  struct History {
    int64_t forward_time = 0;  // of its latest forward
    int64_t forwards = 0;      // these two count the entries since the previous backward
    int64_t backwards = 0;
    int64_t earlier_backwards = 1;
  };

  bool ran_before(int64_t first, int64_t second) const {
    return histories_.at(first).forward_time < histories_.at(second).forward_time;
  }

  std::map<int64_t, History> histories_;
  std::map<Entry, std::optional<int64_t>> successors_;
  std::optional<Entry> latest_;
  int64_t time_ = 0;
};

}  // namespace drawbar::sharding
