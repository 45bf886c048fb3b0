#include "notice.hpp"

#include <cstring>
#include <map>

namespace drawbar::communication {
namespace {

std::string collective_of(const Notice& notice) {
  return {notice.collective.data(), strnlen(notice.collective.data(), notice.collective.size())};
}

}  // namespace

void Notice::post(Clock::time_point since, Clock::time_point checked, const std::vector<int>& ranks,
                  const std::string& what) {
  for (int rank = 0; std::atomic<bool>& is_awaited : awaits) is_awaited = std::ranges::count(ranks, rank++) > 0;
  collective.at(what.copy(collective.data(), collective.size() - 1)) = '\0';
  checked_at = checked.time_since_epoch().count();
  idle_since = since.time_since_epoch().count();
}

std::optional<Wait> wait_of(int rank, const Notice& notice) {
  const auto* awaited = std::ranges::find_if(notice.awaits, [](bool is_awaited) { return is_awaited; });
  if (notice.idle_since == 0 || awaited == notice.awaits.end()) return std::nullopt;
  return Wait{rank, static_cast<int>(awaited - notice.awaits.begin()), collective_of(notice)};
}

std::optional<std::vector<Wait>> find_deadlock(int rank, const std::vector<const Notice*>& notices) {
  const auto notice_of = [&](int other) -> const Notice& { return *notices[static_cast<size_t>(other)]; };
  std::map<int, int> awaited_by;
  std::vector<int> frontier{rank};
  while (!frontier.empty() && !awaited_by.contains(rank)) {
    const int waiter = frontier.back();
    frontier.pop_back();
    for (int other = 0; other < std::ssize(notices) && notice_of(waiter).idle_since != 0; ++other) {
      if (notice_of(waiter).awaits.at(static_cast<size_t>(other)) && awaited_by.emplace(other, waiter).second)
        frontier.push_back(other);
    }
  }
  if (!awaited_by.contains(rank)) return std::nullopt;

  std::vector<Wait> cycle;
  Clock::rep last_to_begin = 0;
  Clock::rep first_to_check = INT64_MAX;
  for (int awaited = rank; cycle.empty() || awaited != rank; awaited = cycle.front().rank) {
    const Notice& notice = notice_of(awaited_by.at(awaited));
    cycle.insert(cycle.begin(), {awaited_by.at(awaited), awaited, collective_of(notice)});
    // In this order, so that a wait that begins in between counts as too young.
    first_to_check = std::min(first_to_check, notice.checked_at.load());
    const Clock::rep since = notice.idle_since;
    last_to_begin = std::max(last_to_begin, since != 0 ? since : INT64_MAX);
  }
  return Clock::duration(first_to_check - last_to_begin) > std::chrono::seconds(1) ? std::optional(cycle)
                                                                                   : std::nullopt;
}

}  // namespace drawbar::communication
