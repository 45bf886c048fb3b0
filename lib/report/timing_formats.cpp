#include "report/timing_formats.hpp"

#include <iomanip>
#include <sstream>
#include <utility>

#include "drawbar/util/json.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::report {

using os::Timeline;
using util::Json;

std::string format_breakdown(const Timeline& timeline, int64_t steps) {
  std::ostringstream text;
  text << std::fixed << std::setprecision(2);
  const auto list = [&](const char* separator, const Timeline::Totals& totals) {
    for (const auto& [name, time] : totals) {
      text << std::exchange(separator, ", ") << name << ' '
           << std::chrono::duration<double, std::milli>(time).count() / static_cast<double>(steps);
    }
  };
  list("ms a step: ", timeline.phases());
  list("\n  within those: ", timeline.spans());
  return text.str();
}

std::string format_trace_events(const Timeline& timeline, const std::vector<Timeline::Event>& events, int rank) {
  if (events.size() == Timeline::most_events)
    util::warn("the trace ends after " + std::to_string(Timeline::most_events) +
               " events of a rank; trace fewer steps");
  std::string text =
      Json{{"ph", "M"}, {"name", "process_name"}, {"pid", rank}, {"args", {{"name", "rank " + std::to_string(rank)}}}}
          .dump();
  // Whole microseconds, rounded alike, so that a span never sticks out of its phase.
  const auto stamp = [](Timeline::Clock::time_point time) {
    return time.time_since_epoch() / std::chrono::microseconds(1);
  };
  for (const Timeline::Event& event : events) {
    const Json entry{{"ph", "X"},
                     {"name", (event.is_phase ? timeline.phases() : timeline.spans()).at(event.index).first},
                     {"cat", event.is_phase ? "phase" : "span"},
                     {"pid", rank},
                     {"tid", 0},
                     {"ts", stamp(event.began)},
                     {"dur", stamp(event.ended) - stamp(event.began)}};
    text += ",\n" + entry.dump(-1, ' ', false, Json::error_handler_t::replace);
  }
  return text;
}

}  // namespace drawbar::report
