// Tells the sharding plugin when forward and backward enter and leave a unit, so that ZeRO-3 can gather its parameters
// and free them again. A unit is what FSDP calls one: a block whose parameters are gathered together.
#pragma once

#include <set>

#include "engine/parameters.hpp"

namespace drawbar::engine {

class Graph;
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

// The parameters that any of them lists.
std::unordered_set<const c10::TensorImpl*> tensors_in(const std::vector<Unit>& units);

// An engine's units, and which of them are open.
class Units : public std::enable_shared_from_this<Units> {
 public:
  struct Entry {
    std::string name;
    std::vector<size_t> parameters;  // ascending
  };

  // There is none if the sharding plugin does not care about units.
  struct Listener {
    std::function<void(size_t unit, bool in_backward)> enter;
    std::function<void(size_t unit)> exit;
  };

  // Makes the list, and points each of `units` at it.
  static std::shared_ptr<Units> attach(const std::vector<Unit>& units, const Parameters& parameters, bool recomputes);

  const std::vector<Entry>& entries() const { return entries_; }
  bool recomputes() const { return recomputes_; }
  void report_to(Listener listener) { listeners_.push_back(std::move(listener)); }

  // Told of each parameter while it is still whole, so that a write to it is not lost.
  void before_leaving(std::function<void(size_t parameter)> sync) { sync_ = std::move(sync); }

  // Unit's functions of the same names say what these do. `began` is what `enter` gave.
  uint64_t enter(size_t unit);
  Unit::Tensors leave(size_t unit, uint64_t began, Unit::Tensors results);

  // For a use that backward does not go through.
  void leave(size_t unit);

  // A unit of each of these parameters, unless the sharding plugin does not care about units.
  std::vector<size_t> units_of(const std::vector<size_t>& parameters) const;

  // Before a backward through `graph`: has a unit opened also if backward enters it by a tensor that is not among its
  // results, such as a loss that a module keeps in a member.
  void prepare_backward(const Graph& graph);
  bool has_calls() const { return !calls_.empty(); }

  // Both end what backward has opened, and throw if a unit is still running. The first leaves those open that a second
  // derivative needs.
  void close_finished();
  void close_all();

  // When the graphs that were built so far can no longer be used.
  void forget_calls() { calls_.clear(); }

 private:
  // One run of a unit's forward. The times are autograd's sequence numbers.
  struct Call {
    size_t unit;
    uint64_t began;
    uint64_t ended;
  };

  void open(size_t unit, bool in_backward) const;
  void close(size_t unit) const;
  std::function<void()> opener_of(const Call& call);
  void reach(const Call& call);
  void close_calls(uint64_t first_time, uint64_t last_time = UINT64_MAX);

  const Parameters* parameters_ = nullptr;
  std::vector<Entry> entries_;
  bool recomputes_ = false;
  std::vector<Listener> listeners_;
  std::function<void(size_t parameter)> sync_;
  int running_ = 0;
  std::vector<Call> calls_;  // that backward may reach
  std::vector<Call> in_backward_;

  // A backward with create_graph makes new nodes that need the weights, so these units stay open until close_all.
  std::set<size_t> kept_open_;
};

}  // namespace drawbar::engine
