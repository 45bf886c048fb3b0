#include "base/timeline.hpp"

#include <algorithm>
#include <utility>

namespace drawbar::base {
namespace {

thread_local std::weak_ptr<Timeline> watcher;

}  // namespace

void Timeline::watch() { watcher = weak_from_this(); }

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

Span::Span(std::string_view name, std::string_view more) : timeline_(watcher.lock()) {
  if (!timeline_) return;
  name_.append(name).append(more);
  began_ = Timeline::Clock::now();
}

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of memory
Span::~Span() {
  if (timeline_) timeline_->add_span(name_, began_);
}

}  // namespace drawbar::base
