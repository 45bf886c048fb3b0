// Where a rank's time goes, for wall_clock_breakdown and for traces.
#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

namespace drawbar::process {

// The phases of a step follow each other without gaps, and spans lie within them.
class Timeline : public std::enable_shared_from_this<Timeline> {
 public:
  // The same on all hosts, as far as their clocks agree.
  using Clock = std::chrono::system_clock;
  static constexpr size_t most_events = 1'000'000;

  // From now on it gets the spans of the calling thread.
  void watch();
  void keep_events() { keeps_events_ = true; }
  bool keeps_events() const { return keeps_events_; }

  // Returns its milliseconds.
  double end_phase(const char* name);
  void add_span(const std::string& name, Clock::time_point began);

  // The mean milliseconds of each since the last call, over that many steps.
  std::string take_breakdown(int64_t steps);

  // In Chrome's trace format, separated by commas. It keeps no more after this.
  std::string take_events(int rank);

 private:
  using Totals = std::vector<std::pair<std::string, Clock::duration>>;
  struct Event {
    const Totals* totals;
    size_t index;
    Clock::time_point began;
    Clock::time_point ended;
  };

  Clock::time_point add(Totals& totals, const std::string& name, Clock::time_point began);

  Clock::time_point phase_began_ = Clock::now();
  Totals phases_;
  Totals spans_;
  bool keeps_events_ = false;
  std::vector<Event> events_;
};

// Times its own life, if a timeline watches this thread.
class Span {
 public:
  explicit Span(std::string_view name, std::string_view more = "");
  Span(Span&&) = delete;
  ~Span();

 private:
  std::shared_ptr<Timeline> timeline_;
  std::string name_;
  Timeline::Clock::time_point began_;
};

}  // namespace drawbar::process
