// Tells the sharding plugin when forward and backward enter and leave a unit, so that ZeRO-3 can gather its parameters
// and free them again. A unit is what FSDP calls one: a block whose parameters are gathered together.
#pragma once

#include <set>

#include "engine/parameters.hpp"
#include "engine/turns.hpp"

namespace drawbar::engine {

class Graph;
class Units;

// The state that the copies of a public Unit share.
struct UnitState {
  std::vector<at::Tensor> parameters;  // without repeats
  std::vector<at::Tensor> buffers{};
  std::unordered_set<const c10::TensorImpl*> of_inner_units{};
  Recompute recompute;

  // The newest engine whose model lists the unit sets these two.
  std::weak_ptr<Units> engine{};
  size_t index = 0;
};

// Returns the parameters that are in any of the units.
std::unordered_set<const c10::TensorImpl*> tensors_in(const std::vector<Unit>& units);

// An engine's units. A unit is open while the sharding plugin keeps its parameters gathered.
class Units : public std::enable_shared_from_this<Units> {
 public:
  struct Entry {
    std::string name;
    std::vector<size_t> parameters;  // ascending
    bool takes_turns = false;        // gathering it is a collective
    int holders = 0;
  };

  // Each sharding plugin that reshards units has a listener. Below ZeRO-3 there is none.
  struct Listener {
    std::function<void(size_t unit, bool in_backward)> enter;
    std::function<void(size_t unit)> exit;
  };

  // Why a unit is open. With a loan its parameters stay lazy, and in service only other ranks need it.
  enum class Use : uint8_t { forward, backward, loan, service };

  // lib/access sets these, so that no write to a gathered weight is lost.
  struct Watcher {
    std::function<void()> end_loans = [] {};
    std::function<void(size_t unit, Use)> opened = [](size_t, Use) {};   // is called for the first holder
    std::function<void(size_t unit, Use)> closing = [](size_t, Use) {};  // is called for the last holder
  };

  // Makes an engine's Units, and connects each of `units` to it.
  static std::shared_ptr<Units> attach(const std::vector<Unit>& units, Parameters& parameters, bool recomputes);

  // Call this once the sharding plugins have made their plans. All ranks call.
  void start(Turns& turns, const ProcessGroup& world);
  bool take_turns() const { return take_turns_; }

  // Serves the other ranks until none needs a unit any more.
  void end_pass();

  const std::vector<Entry>& entries() const { return entries_; }
  bool recomputes() const { return recomputes_; }
  bool reshards() const { return !listeners_.empty(); }
  void report_to(Listener listener) { listeners_.push_back(std::move(listener)); }

  void set_watcher(Watcher watcher) { watcher_ = std::move(watcher); }

  // Unit::run calls this before a forward's first unit. The engine may replace these Units in it.
  std::function<void()> before_forward = [] {};

  // `subject` is as for Turns::take.
  void open(size_t unit, Use use, const std::string& subject = "");
  void close(size_t unit, Use use);

  // These implement Unit::enter and Unit::leave. `began` is the number that `enter` returned.
  uint64_t enter(size_t unit);
  Unit::Tensors leave(size_t unit, uint64_t began, Unit::Tensors results);

  // Leaves a unit that was entered only to read or write its parameters, so that no backward will reach it.
  void leave(size_t unit);

  // Hooks `graph`, so that a unit is also gathered if backward enters it by a tensor that is not among its results,
  // such as a loss that a module keeps in a member.
  void prepare_backward(const Graph& graph);
  bool has_calls() const { return !calls_.empty(); }

  // True within a unit's forward, and while the program has parameters gathered.
  bool is_running() const { return running_ > 0; }

  // Both reshard the units that backward or a loan has gathered. `close_finished` spares those that a second derivative
  // needs.
  void close_finished();
  void close_all();

  // Throws unless all units can be resharded.
  void refuse_if_running() const;

  // Forgets the recorded forward calls. After an update their graphs can no longer be used.
  void forget_calls() { calls_.clear(); }

 private:
  // One run of a unit's forward. The times are autograd's sequence numbers.
  struct Call {
    size_t unit;
    uint64_t began;
    uint64_t ended;
  };

  void gather(size_t unit, bool in_backward) const;
  void reshard(size_t unit) const;
  void serve(size_t unit, bool in_backward);
  std::function<void()> opener_of(const Call& call);
  void reach(const Call& call);
  void close_calls(uint64_t first_time, uint64_t last_time = UINT64_MAX);

  Parameters* parameters_ = nullptr;
  Turns* turns_ = nullptr;
  bool take_turns_ = false;
  std::vector<Entry> entries_;
  bool recomputes_ = false;
  std::vector<Listener> listeners_;
  Watcher watcher_;
  int running_ = 0;
  std::vector<Call> calls_;  // the forward calls that a backward may still reach
  std::vector<Call> in_backward_;

  // A backward with create_graph makes new nodes that need the weights, so these units stay open until close_all.
  std::set<size_t> kept_open_;
};

}  // namespace drawbar::engine
