#include "engine/turns.hpp"

#include <chrono>
#include <thread>

#include "drawbar/error.hpp"

namespace drawbar::engine {
namespace {

bool is_unit(Turn turn) { return turn.kind == Turn::Kind::unit_forward || turn.kind == Turn::Kind::unit_backward; }

bool fulfils(Turn turn, Turn wish) {
  const bool ignores_index = wish.kind == Turn::Kind::backward_begin || wish.kind == Turn::Kind::meeting;
  return turn.kind == wish.kind && (ignores_index || turn.index == wish.index);
}

}  // namespace

Turns::Turns(tensor::Communicator world, double patience_seconds)
    : world_(std::move(world)),
      patience_seconds_(patience_seconds),
      posts_(std::make_unique<std::vector<int64_t>>(2 * world_.size())) {}

// The transport may still write to the posts of an unfinished round, so those are left to it.
Turns::~Turns() {
  if (ticket_) std::ignore = posts_.release();
}

Turn Turns::take(Turn wish, const std::string& subject) {
  while (world_.size() > 1) {
    if (!is_undecided_) post(wish);
    if (!subject.empty()) wait_briefly(subject);
    const Turn turn = decide();
    if (fulfils(turn, wish)) return turn;
    serve(turn);
  }
  return wish;
}

void Turns::announce(Turn turn) {
  if (world_.size() == 1) return;
  if (is_undecided_) serve(decide());
  post(turn);
  predicted_ = turn;
  decide();
}

bool Turns::is_unanimous() {
  return !latest_ || std::ranges::all_of(wishes(), [&](Turn wish) { return wish == latest_; });
}

void Turns::post(Turn wish) {
  predicted_ = predict();
  const drawbar_buffer all{posts_->data(), std::ssize(*posts_), DRAWBAR_INT64, {DRAWBAR_CPU, 0}};
  const drawbar_buffer own = drawbar_subrange(all, int64_t{2} * world_.rank(), 2);
  std::ranges::copy(std::array{static_cast<int64_t>(wish.kind), wish.index}, static_cast<int64_t*>(own.data));
  ticket_ = world_.start(tensor::collective(DRAWBAR_ALL_GATHER, "the engine's next turn", own, all));
  is_undecided_ = true;
}

// This uses only what all ranks have posted, so all predict the same. A wrong guess costs one needless all-gather.
std::optional<Turn> Turns::predict() {
  if (!latest_ || !is_unanimous()) return std::nullopt;
  if (const std::optional<Turn> before = std::exchange(latest_unanimous_, latest_); before && is_unit(*before)) {
    const auto known = successors_.find(*before);
    successors_.insert_or_assign(*before,
                                 Successor{*latest_, known != successors_.end() && known->second.turn == *latest_});
  }
  const auto next = successors_.find(*latest_);
  if (next == successors_.end() || !next->second.is_confirmed || !is_unit(next->second.turn)) return std::nullopt;
  return next->second.turn;
}

void Turns::wait_briefly(const std::string& subject) const {
  using namespace std::chrono_literals;
  const auto start = std::chrono::steady_clock::now();
  while (ticket_ && !world_.test(*ticket_)) {
    const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - start;
    if (waited.count() > patience_seconds_)
      throw Error(subject + " is spread over the ranks, and the others have not come to gather it; " +
                  "use it on all ranks, after a barrier if some are slow");
    waited > 1ms ? std::this_thread::sleep_for(100us) : std::this_thread::yield();
  }
}

std::vector<Turn> Turns::wishes() {
  if (ticket_) world_.wait(*ticket_);
  ticket_.reset();
  std::vector<Turn> all;
  for (size_t i = 0; i < posts_->size(); i += 2)
    all.push_back({static_cast<Turn::Kind>((*posts_)[i]), (*posts_)[i + 1]});
  return all;
}

Turn Turns::decide() {
  const Turn turn = predicted_ ? *predicted_ : std::ranges::min(wishes());
  latest_ = turn;
  is_undecided_ = false;
  return turn;
}

void Turns::serve(Turn turn) const {
  if (const auto server = servers_.find(turn.kind); server != servers_.end()) server->second(turn.index);
}

}  // namespace drawbar::engine
