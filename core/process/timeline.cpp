#include "process/timeline.hpp"

#include <iomanip>
#include <nlohmann/json.hpp>
#include <sstream>
#include <utility>

#include "process/log.hpp"

namespace drawbar::process {
namespace {

thread_local std::weak_ptr<Timeline> watcher;

template <class Unit>
double count_in(Timeline::Clock::duration time) {
  return std::chrono::duration<double, Unit>(time).count();
}

}  // namespace

void Timeline::watch() { watcher = weak_from_this(); }

double Timeline::end_phase(const char* name) {
  const Clock::time_point began = std::exchange(phase_began_, add(phases_, name, phase_began_));
  return count_in<std::milli>(phase_began_ - began);
}

void Timeline::add_span(const std::string& name, Clock::time_point began) { add(spans_, name, began); }

Timeline::Clock::time_point Timeline::add(Totals& totals, const std::string& name, Clock::time_point began) {
  const Clock::time_point ended = Clock::now();
  const auto index = static_cast<size_t>(std::ranges::find(totals, name, &Totals::value_type::first) - totals.begin());
  if (index == totals.size()) totals.emplace_back(name, 0);
  totals[index].second += ended - began;
  if (keeps_events_ && events_.size() < most_events) events_.push_back({&totals, index, began, ended});
  return ended;
}

std::string Timeline::take_breakdown(int64_t steps) {
  std::ostringstream text;
  text << std::fixed << std::setprecision(2);
  const auto list = [&](const char* separator, Totals& totals) {
    for (auto& [name, time] : totals) {
      text << std::exchange(separator, ", ") << name << ' '
           << count_in<std::milli>(std::exchange(time, {})) / static_cast<double>(steps);
    }
  };
  list("ms a step: ", phases_);
  list("\n  within those: ", spans_);
  return text.str();
}

std::string Timeline::take_events(int rank) {
  keeps_events_ = false;
  using nlohmann::json;
  if (events_.size() == most_events)
    warn("the trace ends after " + std::to_string(most_events) + " events of a rank; trace fewer steps");
  std::string text =
      json{{"ph", "M"}, {"name", "process_name"}, {"pid", rank}, {"args", {{"name", "rank " + std::to_string(rank)}}}}
          .dump();
  // Whole microseconds, rounded alike, so that a span never sticks out of its phase.
  const auto stamp = [](Clock::time_point time) { return time.time_since_epoch() / std::chrono::microseconds(1); };
  for (const Event& event : std::exchange(events_, {})) {
    const json entry{{"ph", "X"},
                     {"name", event.totals->at(event.index).first},
                     {"cat", event.totals == &phases_ ? "phase" : "span"},
                     {"pid", rank},
                     {"tid", 0},
                     {"ts", stamp(event.began)},
                     {"dur", stamp(event.ended) - stamp(event.began)}};
    text += ",\n" + entry.dump(-1, ' ', false, json::error_handler_t::replace);
  }
  return text;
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

}  // namespace drawbar::process
