// Reports an engine's steps: log lines, monitors, the wall-clock breakdown, and traces.
#pragma once

#include "distributed/world.hpp"
#include "engine/stepper.hpp"
#include "os/timeline.hpp"
#include "report/monitor.hpp"

namespace drawbar::report {

class Reporter {
 public:
  // The phase for all time outside the engine's own calls.
  static constexpr const char* program_phase = "data and forward";

  // The three arguments must outlive the reporter.
  Reporter(const config::Settings& settings, const distributed::ProcessGroups& groups, const engine::Stepper& stepper);
  Reporter(Reporter&&) = delete;
  ~Reporter();

  // An engine that has made a new plan has another Stepper.
  void follow(const engine::Stepper& stepper) { stepper_ = &stepper; }

  // Opens the monitors and starts the clock. All ranks must call this. `own_monitor` may be empty.
  void start(const Monitor& own_monitor);

  // Sends the other ranks' warnings to rank 0, which prints them. All ranks must call this.
  void collect_warnings() const;

  // Ends a timed phase of the step. It does nothing unless the steps are timed.
  void end_phase(const char* name);

  // All ranks call `add_loss` after each backward, and `report_step` after each optimizer step.
  void add_loss(const at::Tensor& loss, bool is_divided);
  void report_step();

  void write_figures(const std::vector<Figure>& figures) const;

  void start_trace() { start_timing().keep_events(); }
  void save_trace(const std::filesystem::path& file);

 private:
  os::Timeline& start_timing();
  void report_skip();
  void write_monitors();
  void print_breakdown();

  const config::Settings* settings_;
  const distributed::ProcessGroups* groups_;
  const engine::Stepper* stepper_;
  bool has_monitors_ = false;
  std::vector<Writer> monitors_;        // empty except on rank 0
  std::vector<Writer> fresh_monitors_;  // copies from before their first call
  int64_t reported_samples_ = 0;
  std::shared_ptr<os::Timeline> timeline_;  // null unless the steps are timed
  int64_t steps_since_breakdown_ = 0;
  int64_t skipped_steps_ = 0;  // these were skipped by this process, not before a resume

  // These two accumulate over the current step.
  at::Tensor loss_sum_;
  std::map<std::string_view, double> phase_milliseconds_;
};

}  // namespace drawbar::report
