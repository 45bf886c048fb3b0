// Lets ranks that need different collectives agree on one order. At ZeRO-3 one rank may skip a unit that another runs,
// and at any stage one rank may run a further backward, or read a gradient.
//
// In each round every rank posts the turn that it wishes for. All ranks then take the most urgent of those turns: the
// ranks that wished for it go on, and the others serve it and post their wish again. While the ranks keep to an order
// of units that they have run before, they take the next unit without waiting for the round.
#pragma once

#include <map>
#include <optional>

#include "tensor/communicator.hpp"

namespace drawbar::engine {

struct Turn {
  // The most urgent kind comes first. A turn ends a phase only once no rank wishes for anything within that phase.
  enum class Kind : uint8_t {
    running_backward,  // below ZeRO-3, a backward starts without waiting for its round
    question,          // for the program's own optimizer
    state_read,
    unit_forward,
    unit_backward,
    pass_end,  // of a forward, or of a backward that the sharding plugin has no part in
    backward_begin,
    backward_end,
    gradient_read,
    edit,     // a change to the shards waits for the ranks that still read them
    meeting,  // the ranks go on together, as for a step or a save
  };

  Kind kind;
  int64_t index = 0;

  auto operator<=>(const Turn&) const = default;
};

class Turns {
 public:
  Turns(tensor::Communicator world, double patience_seconds);
  Turns(Turns&&) = delete;
  ~Turns();

  // Sets how a rank serves a kind of turn. That must run the same collectives as the ranks that wished for it do.
  void serve_with(Turn::Kind kind, std::function<void(int64_t index)> server) { servers_[kind] = std::move(server); }

  // Serves other turns until this one comes, and returns it. Any `backward_begin` or `meeting` fulfils a wish for its
  // kind. With a `subject`, it throws an error that names it if the other ranks do not come soon.
  Turn take(Turn wish, const std::string& subject = "");

  // Takes a `running_backward` turn at once.
  void announce(Turn turn);

  // Waits for the latest round, and says whether every rank had wished for its turn.
  bool is_unanimous();

 private:
  struct Successor {
    Turn turn;
    bool is_confirmed;  // it has come next twice in a row
  };

  void post(Turn wish);
  std::optional<Turn> predict();
  void wait_briefly(const std::string& subject) const;
  std::vector<Turn> wishes();
  Turn decide();
  void serve(Turn turn) const;

  tensor::Communicator world_;
  double patience_seconds_;
  std::map<Turn::Kind, std::function<void(int64_t)>> servers_;
  std::unique_ptr<std::vector<int64_t>> posts_;  // a kind and an index for each rank
  std::optional<drawbar_ticket> ticket_;
  bool is_undecided_ = false;  // this rank has posted a wish, and has not yet taken that round's turn
  std::optional<Turn> predicted_;
  std::optional<Turn> latest_;
  std::optional<Turn> latest_unanimous_;
  std::map<Turn, Successor> successors_;
};

}  // namespace drawbar::engine
