// Times a piece of work, such as one collective, for wall_clock_breakdown and for traces.
#pragma once

#include <chrono>
#include <memory>
#include <string>

namespace drawbar::base {

class SpanListener {
 public:
  // This is wall time, so that the traces of several hosts line up.
  using Clock = std::chrono::system_clock;

  virtual ~SpanListener() = default;
  virtual void add_span(const std::string& name, Clock::time_point began) = 0;
};

// A Span reports its own lifetime to the calling thread's listener, if there is one.
class Span {
 public:
  static void report_to(std::weak_ptr<SpanListener> listener);

  explicit Span(std::string_view name, std::string_view suffix = "");
  Span(Span&&) = delete;
  ~Span();

 private:
  std::shared_ptr<SpanListener> listener_;
  std::string name_;
  SpanListener::Clock::time_point began_;
};

}  // namespace drawbar::base
