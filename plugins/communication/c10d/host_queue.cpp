#include "host_queue.hpp"

namespace drawbar::communication {

HostQueue::HostQueue(Placement placement)
    : state_(std::make_shared<State>(Route(std::move(placement)))), thread_([state = state_] { serve(*state); }) {}

HostQueue::~HostQueue() {
  std::unique_lock lock(state_->mutex);
  state_->is_closed = true;
  state_->changed.notify_all();
  state_->changed.wait(lock, [&] { return !state_->uses_buffers; });
  // A wait for a rank that never arrives cannot be interrupted, so such a thread is detached.
  const bool may_be_waiting = !state_->requests.empty() && !state_->failure;
  lock.unlock();
  may_be_waiting ? thread_.detach() : thread_.join();
}

int64_t HostQueue::enqueue(Request request, GpuHistory history) {
  const std::scoped_lock lock(state_->mutex);
  state_->requests.emplace_back(std::move(request), history);
  state_->changed.notify_all();
  return state_->finished + std::ssize(state_->requests) - 1;
}

bool HostQueue::is_done(int64_t number) const {
  const std::scoped_lock lock(state_->mutex);
  if (number >= state_->finished && state_->failure) std::rethrow_exception(state_->failure);
  return number < state_->finished;
}

void HostQueue::wait(int64_t number) const {
  std::unique_lock lock(state_->mutex);
  state_->changed.wait(lock, [&] { return number < state_->finished || state_->failure; });
  if (number >= state_->finished) std::rethrow_exception(state_->failure);
}

void HostQueue::serve(State& state) {
  std::unique_lock lock(state.mutex);
  while (!state.failure) {
    state.changed.wait(lock, [&] { return !state.requests.empty() || state.is_closed; });
    if (state.is_closed) return;
    const auto& [request, history] = state.requests.front();
    lock.unlock();
    const std::exception_ptr failure = run(state, request, history);
    lock.lock();
    state.failure = failure;
    state.uses_buffers = false;
    state.requests.pop_front();
    state.finished += failure ? 0 : 1;
    state.changed.notify_all();
  }
}

std::exception_ptr HostQueue::run(State& state, const Request& request, GpuHistory history) {
  try {
    compare_with_peers(state.route, request, history);
    {
      const std::scoped_lock lock(state.mutex);
      if (state.is_closed) return nullptr;
      state.uses_buffers = true;
    }
    state.route.run(request);
    return nullptr;
  } catch (const sdk::Error&) {
    return std::current_exception();
  } catch (const std::exception& error) {
    const std::string cause = error.what();
    const std::string waited =
        "rank " + std::to_string(state.route.global_rank()) + " waited in " + request.signature.describe();
    if (cause.find("Timed out") != std::string::npos)
      return std::make_exception_ptr(
          sdk::Error(waited + " until the timeout; raise communication.params.timeout_s if a rank is only slow"));
    return std::make_exception_ptr(
        sdk::Error(waited + ", but another rank has ended or cannot be reached: " + cause.substr(0, cause.find('\n')),
                   DRAWBAR_PEER_FAILURE));
  }
}

void HostQueue::compare_with_peers(Route& route, const Request& request, GpuHistory history) {
  struct Handshake {
    Signature signature;
    GpuHistory history;
    int64_t count;  // for an all-to-all: the elements that the sender has for the receiver
  };
  std::vector<Handshake> own(route.size(), {request.signature, history, 0});
  for (size_t member = 0; member < request.send_counts.size(); ++member)
    own[member].count = request.send_counts[member];
  std::vector<Handshake> theirs = own;
  route.exchange_notes(std::as_bytes(std::span(own)), std::as_writable_bytes(std::span(theirs)));

  const int rank = route.global_rank();
  for (size_t member = 0; member < theirs.size(); ++member) {
    request.signature.expect_same(rank, theirs[member].signature, route.global_rank(member));
    // A rank may be ahead on the GPU. At the end of backward none is.
    if (theirs[member].history.count == history.count && theirs[member].history.hash != history.hash)
      throw sdk::Error("ranks " + std::to_string(rank) + " and " + std::to_string(route.global_rank(member)) +
                       " have started different collectives on their GPUs, or in another order; with experts, make all "
                       "ranks use the same parameters in a step");
    if (!request.receive_counts.empty())
      request.signature.expect_count(route.global_rank(member), theirs[member].count, rank,
                                     request.receive_counts[member]);
  }
}

}  // namespace drawbar::communication
