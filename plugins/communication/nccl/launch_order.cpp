#include "launch_order.hpp"

#include <set>

namespace drawbar::communication {
namespace {

// The ABI lets ranks start on their groups in different orders. Then a connection may never come until other groups
// have gone ahead, which works as long as the kernels fit on the GPU together.
constexpr Seconds patience{5};

}  // namespace

void LaunchOrder::advance() {
  std::set<const NcclProcessGroup*> overtaken;
  for (auto next = waiting_.begin(); next != waiting_.end();) {
    if (overtaken.contains(next->group)) {
      ++next;
    } else if (next->group->enqueue_next()) {
      next = waiting_.erase(next);
      if (next != waiting_.end() && overtaken.empty()) next->since = Clock::now();
    } else if (Clock::now() - next->since > patience) {
      overtaken.insert(next++->group);
    } else {
      return;
    }
  }
}

}  // namespace drawbar::communication
