#include "wait_record.hpp"

#include <cstring>
#include <map>

namespace drawbar::communication {
namespace {

std::string collective_of(const WaitRecord& record) {
  return {record.collective.data(), strnlen(record.collective.data(), record.collective.size())};
}

}  // namespace

void WaitRecord::publish(Clock::time_point since, Clock::time_point checked, const std::vector<int>& ranks,
                         const std::string& what) {
  for (int rank = 0; std::atomic<bool>& is_awaited : awaits) is_awaited = std::ranges::count(ranks, rank++) > 0;
  collective.at(what.copy(collective.data(), collective.size() - 1)) = '\0';
  checked_at = checked.time_since_epoch().count();
  idle_since = since.time_since_epoch().count();
}

std::optional<StalledWait> wait_of(int rank, const WaitRecord& record) {
  const auto* awaited = std::ranges::find_if(record.awaits, [](bool is_awaited) { return is_awaited; });
  if (record.idle_since == 0 || awaited == record.awaits.end()) return std::nullopt;
  return StalledWait{rank, static_cast<int>(awaited - record.awaits.begin()), collective_of(record)};
}

std::optional<std::vector<StalledWait>> find_deadlock(int rank, const std::vector<const WaitRecord*>& records) {
  const auto wait_record_of = [&](int other) -> const WaitRecord& { return *records[static_cast<size_t>(other)]; };
  std::map<int, int> awaited_by;
  std::vector<int> frontier{rank};
  while (!frontier.empty() && !awaited_by.contains(rank)) {
    const int waiter = frontier.back();
    frontier.pop_back();
    for (int other = 0; other < std::ssize(records) && wait_record_of(waiter).idle_since != 0; ++other) {
      if (wait_record_of(waiter).awaits.at(static_cast<size_t>(other)) && awaited_by.emplace(other, waiter).second)
        frontier.push_back(other);
    }
  }
  if (!awaited_by.contains(rank)) return std::nullopt;

  std::vector<StalledWait> cycle;
  Clock::rep last_to_begin = 0;
  Clock::rep first_to_check = INT64_MAX;
  for (int awaited = rank; cycle.empty() || awaited != rank; awaited = cycle.front().rank) {
    const WaitRecord& record = wait_record_of(awaited_by.at(awaited));
    cycle.insert(cycle.begin(), {awaited_by.at(awaited), awaited, collective_of(record)});
    // Read in this order, so that a wait that begins in between counts as too recent.
    first_to_check = std::min(first_to_check, record.checked_at.load());
    const Clock::rep since = record.idle_since;
    last_to_begin = std::max(last_to_begin, since != 0 ? since : INT64_MAX);
  }
  return Clock::duration(first_to_check - last_to_begin) > std::chrono::seconds(1) ? std::optional(cycle)
                                                                                   : std::nullopt;
}

}  // namespace drawbar::communication
