// Measures where a rank's time goes, for wall_clock_breakdown and for traces.
#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "base/span.hpp"

namespace drawbar::os {

// A phase is a top-level part of a step, such as backward; phases follow each other without gaps. A span is a piece of
// work within a phase, such as one collective.
class Timeline final : public base::SpanListener, public std::enable_shared_from_this<Timeline> {
 public:
  using Totals = std::vector<std::pair<std::string, Clock::duration>>;
  static constexpr size_t most_events = 1'000'000;

  struct Event {
    bool is_phase;
    size_t index;  // into `phases` or `spans`
    Clock::time_point began;
    Clock::time_point ended;
  };

  // Makes this timeline record the spans of the calling thread.
  void watch();

  // Ends the current phase under this name, and returns its length in milliseconds.
  double end_phase(const char* name);
  void add_span(const std::string& name, Clock::time_point began) override;

  // The time spent under each name since `clear_totals`.
  const Totals& phases() const { return phases_; }
  const Totals& spans() const { return spans_; }
  void clear_totals();

  // Single events, for a trace, are recorded from `keep_events` until `take_events`.
  void keep_events() { keeps_events_ = true; }
  bool keeps_events() const { return keeps_events_; }
  std::vector<Event> take_events();

 private:
  Clock::time_point add(Totals& totals, const std::string& name, Clock::time_point began);

  Clock::time_point phase_began_ = Clock::now();
  Totals phases_;
  Totals spans_;
  bool keeps_events_ = false;
  std::vector<Event> events_;
};

}  // namespace drawbar::os
