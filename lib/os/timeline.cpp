#include "os/timeline.hpp"

#include <algorithm>
#include <utility>

namespace drawbar::os {

void Timeline::watch() { base::Span::report_to(weak_from_this()); }

double Timeline::end_phase(const char* name) {
  const Clock::time_point began = std::exchange(phase_began_, add(phases_, name, phase_began_));
  return std::chrono::duration<double, std::milli>(phase_began_ - began).count();
}

void Timeline::add_span(const std::string& name, Clock::time_point began) { add(spans_, name, began); }

Timeline::Clock::time_point Timeline::add(Totals& totals, const std::string& name, Clock::time_point began) {
  const Clock::time_point ended = Clock::now();
  const auto index = static_cast<size_t>(std::ranges::find(totals, name, &Totals::value_type::first) - totals.begin());
  if (index == totals.size()) totals.emplace_back(name, 0);
  totals[index].second += ended - began;
  if (keeps_events_ && events_.size() < most_events) events_.push_back({&totals == &phases_, index, began, ended});
  return ended;
}

void Timeline::clear_totals() {
  for (Totals* totals : {&phases_, &spans_}) {
    for (auto& [name, time] : *totals) time = {};
  }
}

std::vector<Timeline::Event> Timeline::take_events() {
  keeps_events_ = false;
  return std::exchange(events_, {});
}

}  // namespace drawbar::os
