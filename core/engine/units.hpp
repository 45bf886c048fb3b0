// Tells the sharding plugin when forward and backward enter and leave a unit, so that ZeRO-3 can gather its parameters
// and free them again. A unit is what FSDP calls one: a block whose parameters are gathered together.
#pragma once

#include "engine/parameters.hpp"

namespace drawbar::engine {

class Units;

// What the copies of a public Unit share.
struct UnitState {
  std::vector<at::Tensor> parameters;  // without repeats
  std::vector<at::Tensor> buffers{};
  std::unordered_set<const c10::TensorImpl*> of_inner_units{};
  Recompute recompute;

  // Set by the latest engine whose model lists the unit.
  std::weak_ptr<Units> engine{};
  size_t index = 0;
};

// An engine's units, and which of them are open.
class Units : public std::enable_shared_from_this<Units> {
 public:
  struct Entry {
    std::string name;
    std::vector<size_t> parameters;  // ascending
  };

  // Both are empty if the sharding plugin does not care about units.
  struct Listener {
    std::function<void(size_t unit, bool in_backward)> enter;
    std::function<void(size_t unit)> exit;
  };

  // Makes the list, and points each of `units` at it.
  static std::shared_ptr<Units> attach(const std::vector<Unit>& units, const Parameters& parameters, bool recomputes);

  const std::vector<Entry>& entries() const { return entries_; }
  bool recomputes() const { return recomputes_; }
  void report_to(Listener listener) { listener_ = std::move(listener); }

  // Calls `work` within the unit, and has the unit opened again when backward reaches its results.
  Unit::Tensors run(size_t unit, const std::function<Unit::Tensors()>& work);

  // Calls `work` within a unit of each of these parameters.
  void run_with(const std::vector<size_t>& parameters, const std::function<void()>& work);

  // Ends what backward has opened. Throws if a unit is still running.
  void close_all();

 private:
  // One run of a unit's forward. The times are ticks of `clock_`.
  struct Call {
    size_t unit;
    int64_t began;
    int64_t ended;
  };

  void run_within(size_t unit, const std::function<void()>& work);
  void reach(const Call& call);
  void close_calls_after(int64_t time);

  std::vector<Entry> entries_;
  bool recomputes_ = false;
  Listener listener_;
  int64_t clock_ = 0;
  int running_ = 0;
  std::vector<Call> in_backward_;
};

}  // namespace drawbar::engine
