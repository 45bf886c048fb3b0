// What an engine tells of its steps: progress lines, monitors, the breakdown of their time, and traces.
#include <ATen/ops/from_blob.h>

#include <sstream>

#include "engine/state.hpp"
#include "process/log.hpp"
#include "process/new_file.hpp"
#include "tensor/device.hpp"
#include "tensor/messages.hpp"

namespace drawbar {
namespace {

constexpr int64_t usual_steps_per_breakdown = 10;

}  // namespace

process::Timeline& Engine::State::start_timing() {
  if (!timeline) timeline = std::make_shared<process::Timeline>();
  timeline->watch();
  return *timeline;
}

void Engine::State::end_phase(const char* name) {
  if (!timeline) return;
  tensor::wait_for(device);
  phase_milliseconds[name] += timeline->end_phase(name);
}

void Engine::State::start_reporting() {
  for (const config::Monitor& wanted : settings.monitors) {
    tensor::together(world, wanted.block, [&] {
      if (world.rank() == 0) monitors.push_back(monitor::open(wanted));
      return "";
    });
  }
  if (settings.prints_breakdown) start_timing();
}

void Engine::State::report_loss(const at::Tensor& loss) {
  if (settings.monitors.empty()) return;
  const at::Tensor own = loss.detach().to(device, at::kDouble).reshape({1});
  loss_sum = micro_batch == 0 ? own.clone() : loss_sum.add(own);
}

void Engine::State::write_monitors() {
  data_group.all_reduce(loss_sum, Reduction::sum, "monitors");
  const auto terms = static_cast<double>(settings.batch.accumulation * data_group.size());
  monitor::Figures figures{{"train_loss", loss_sum.item<double>() / terms},
                           {"lr", optimizers.learning_rate(0)},
                           {"grad_norm", gradient_norm}};
  if (types.weight == DRAWBAR_FP16 || loss_scale != 1) figures.emplace_back("loss_scale", loss_scale);
  if (settings.prints_breakdown) {
    auto spent = std::exchange(phase_milliseconds, {});
    figures.insert(figures.end(), {{"elapsed_time_ms_forward", spent[program_phase]},
                                   {"elapsed_time_ms_backward", spent["backward"]},
                                   {"elapsed_time_ms_step", spent["norm"] + spent["optimizer"] + spent["weights"]}});
  }
  for (const monitor::Writer& write : monitors) write(*steps * settings.batch.global, figures);
}

void Engine::State::report_step() {
  if (!settings.monitors.empty()) write_monitors();
  ++unreported_steps;
  const int64_t interval = settings.steps_per_print > 0 ? settings.steps_per_print : usual_steps_per_breakdown;
  if (*steps % interval != 0 || world.rank() != 0) return;
  if (settings.steps_per_print > 0) {
    std::ostringstream line;
    line << "step " << *steps << ": skipped " << skipped_steps << ", lr " << optimizers.learning_rate(0)
         << ", gradient norm " << gradient_norm << ", loss scale " << loss_scale;
    process::print(line.str());
  }
  report_breakdown();
}

void Engine::State::report_breakdown() {
  if (!settings.prints_breakdown || unreported_steps == 0 || world.rank() != 0) return;
  process::print("step " + std::to_string(*steps) + ", " +
                 timeline->take_breakdown(std::exchange(unreported_steps, 0)));
}

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of memory
Engine::State::~State() {
  if (std::uncaught_exceptions() == 0) report_breakdown();
}

void Engine::start_trace() { state_->start_timing().keep_events(); }

void Engine::save_trace(const std::filesystem::path& file) {
  State& s = *state_;
  if (!s.timeline || !s.timeline->keeps_events()) throw Error("save_trace was called without start_trace before it");
  std::string own = (rank() == 0 ? "" : ",\n") + s.timeline->take_events(rank());
  if (!s.settings.prints_breakdown) s.timeline.reset();
  std::vector<int64_t> lengths(static_cast<size_t>(world_size()));
  lengths[0] = std::ssize(own);
  const at::Tensor all = world().all_to_all(at::from_blob(own.data(), {lengths[0]}, at::kByte), lengths, "trace").first;
  tensor::together(world(), "trace", [&] {
    if (rank() != 0) return "";
    // A link is followed, not replaced.
    process::NewFile trace(std::filesystem::weakly_canonical(file));
    trace.write("{\"traceEvents\": [\n");
    trace.write(std::span(static_cast<const std::byte*>(all.const_data_ptr()), all.nbytes()));
    trace.write("\n]}\n");
    trace.publish();
    return "";
  });
}

}  // namespace drawbar
