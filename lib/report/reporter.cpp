#include "report/reporter.hpp"

#include <ATen/ops/from_blob.h>

#include <sstream>

#include "distributed/agreement.hpp"
#include "drawbar/util/files.hpp"
#include "drawbar/util/log.hpp"
#include "report/timing_formats.hpp"
#include "tensor/device.hpp"
#include "tensor/messages.hpp"

namespace drawbar::report {
namespace {

std::string skip_count(int64_t steps) {
  return std::to_string(steps) + " steps have been skipped, since their gradients held inf or NaN";
}

}  // namespace

Reporter::Reporter(const config::Settings& settings, const distributed::ProcessGroups& groups,
                   const engine::Stepper& stepper)
    : settings_(&settings), groups_(&groups), stepper_(&stepper) {}

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of memory
Reporter::~Reporter() {
  // No collective is safe here, since the other ranks may have failed.
  for (const std::string& message : util::take_held_warnings())
    util::print("warning: rank " + std::to_string(groups_->world.rank()) + ": " + message);
  if (skipped_steps_ > 1) util::print(skip_count(skipped_steps_));
  if (std::uncaught_exceptions() == 0) print_breakdown();
}

void Reporter::start(const Monitor& own_monitor) {
  has_monitors_ = own_monitor || !settings_->monitors.empty();
  if (own_monitor && groups_->world.rank() == 0)
    monitors_.emplace_back(
        [own_monitor](const std::vector<Figure>& figures, int64_t /*first*/) { own_monitor(figures); });
  for (const config::Monitor& monitor : settings_->monitors) {
    distributed::run_on_first(groups_->world, monitor.block, [&] {
      monitors_.push_back(open_monitor(monitor));
      return "";
    });
  }
  fresh_monitors_ = monitors_;
  collect_warnings();
  if (settings_->prints_breakdown) start_timing();
}

void Reporter::collect_warnings() const {
  const ProcessGroup& world = groups_->world;
  if (world.size() == 1) return;
  std::string own;
  for (const std::string& message : util::take_held_warnings()) own += message + '\0';
  if (tensor::largest_of(world, std::ssize(own), "warnings") == 0) return;
  for (int from = 0; const std::string& texts : tensor::gather_texts(world, own, "warnings")) {
    std::istringstream messages(texts);
    for (std::string message; world.rank() == 0 && std::getline(messages, message, '\0');)
      util::warn_for(from, message);
    ++from;
  }
}

os::Timeline& Reporter::start_timing() {
  if (!timeline_) timeline_ = std::make_shared<os::Timeline>();
  timeline_->watch();
  return *timeline_;
}

void Reporter::end_phase(const char* name) {
  if (!timeline_) return;
  tensor::wait_for(stepper_->model().parameters().device());
  phase_milliseconds_[name] += timeline_->end_phase(name);
}

void Reporter::add_loss(const at::Tensor& loss, bool is_divided) {
  if (!has_monitors_) return;
  const at::Tensor own = loss.detach()
                             .to(stepper_->model().parameters().device(), at::kDouble)
                             .reshape({1})
                             .mul(is_divided ? settings_->batch.accumulation : 1);
  loss_sum_ = loss_sum_.defined() ? loss_sum_.add(own) : own;
}

// The first skipped step gets a warning, and the count is printed whenever it has grown tenfold, and at the end.
void Reporter::report_skip() {
  const engine::Stepper::Progress& progress = stepper_->progress();
  if (++skipped_steps_ == 1) {
    return util::warn("step " + std::to_string(progress.steps) + " is skipped, since its gradients hold inf or NaN" +
                      (progress.loss_scale != 1 ? "; that is normal while the loss scale settles"
                                                : "; if more are, check the data and the model"));
  }
  int64_t leading = skipped_steps_;
  while (leading % 10 == 0) leading /= 10;
  if (leading == 1) util::print(skip_count(skipped_steps_));
}

void Reporter::report_step() {
  if (stepper_->progress().was_skipped && groups_->world.rank() == 0) report_skip();
  // That waits for the other ranks, which would keep a CPU from running ahead of its GPU.
  constexpr int64_t interval_on_gpu = 100;
  if (stepper_->model().parameters().device().is_cpu() || stepper_->progress().steps % interval_on_gpu == 1)
    collect_warnings();
  if (has_monitors_) write_monitors();
  ++steps_since_breakdown_;
  constexpr int64_t default_interval = 10;
  const engine::Stepper::Progress& progress = stepper_->progress();
  const int64_t interval = settings_->steps_per_print > 0 ? settings_->steps_per_print : default_interval;
  if (progress.steps % interval != 0 || groups_->world.rank() != 0) return;
  if (settings_->steps_per_print > 0) {
    std::ostringstream line;
    line << "step " << progress.steps << ": skipped " << progress.skipped_steps << ", lr "
         << stepper_->model().optimizers().options().learning_rate(0) << ", gradient norm " << progress.gradient_norm
         << ", loss scale " << progress.loss_scale;
    util::print(line.str());
  }
  print_breakdown();
}

void Reporter::write_monitors() {
  const engine::Stepper::Progress& progress = stepper_->progress();
  const int64_t samples = progress.steps * settings_->batch.global;
  std::vector<Figure> figures;
  const auto add = [&](const std::string& name, double value) {
    figures.push_back({"Train/Samples/" + name, value, samples});
  };
  // The engine has seen no loss if the program has run backward itself.
  if (loss_sum_.defined()) {
    groups_->data_parallel.all_reduce(loss_sum_, Reduction::sum, "monitors");
    const auto terms = static_cast<double>(settings_->batch.accumulation * groups_->data_parallel.size());
    add("train_loss", std::exchange(loss_sum_, {}).item<double>() / terms);
  }
  add("lr", stepper_->model().optimizers().options().learning_rate(0));
  add("grad_norm", progress.gradient_norm);
  if (stepper_->model().parameters().types().weight == DRAWBAR_FP16 || progress.loss_scale != 1)
    add("loss_scale", progress.loss_scale);
  if (settings_->prints_breakdown) {
    auto spent = std::exchange(phase_milliseconds_, {});
    add("elapsed_time_ms_forward", spent[program_phase]);
    add("elapsed_time_ms_backward", spent["backward"]);
    add("elapsed_time_ms_step", spent["norm"] + spent["optimizer"] + spent["weights"]);
  }
  // After a load has gone back, the run replaces what it has written itself.
  if (samples <= std::exchange(reported_samples_, samples)) monitors_ = fresh_monitors_;
  for (const Writer& write : monitors_) write(figures, samples);
}

void Reporter::write_figures(const std::vector<Figure>& figures) const {
  for (const Writer& write : monitors_) write(figures, (stepper_->progress().steps * settings_->batch.global) + 1);
}

void Reporter::print_breakdown() {
  if (!settings_->prints_breakdown || steps_since_breakdown_ == 0 || groups_->world.rank() != 0) return;
  util::print("step " + std::to_string(stepper_->progress().steps) + ", " +
              format_breakdown(*timeline_, std::exchange(steps_since_breakdown_, 0)));
  timeline_->clear_totals();
}

void Reporter::save_trace(const std::filesystem::path& file) {
  if (!timeline_ || !timeline_->keeps_events()) throw Error("save_trace was called without start_trace before it");
  const ProcessGroup& world = groups_->world;
  std::string own =
      (world.rank() == 0 ? "" : ",\n") + format_trace_events(*timeline_, timeline_->take_events(), world.rank());
  if (!settings_->prints_breakdown) timeline_.reset();
  std::vector<int64_t> lengths(static_cast<size_t>(world.size()));
  lengths[0] = std::ssize(own);
  const at::Tensor all = world.all_to_all(at::from_blob(own.data(), {lengths[0]}, at::kByte), lengths, "trace").first;
  distributed::run_on_first(world, "trace", [&] {
    // A link is followed, not replaced.
    util::NewFile trace(std::filesystem::weakly_canonical(file));
    trace.write("{\"traceEvents\": [\n");
    trace.write(std::span(static_cast<const std::byte*>(all.const_data_ptr()), all.nbytes()));
    trace.write("\n]}\n");
    trace.publish();
    return "";
  });
}

}  // namespace drawbar::report
