// What an engine tells of its steps: progress lines, the breakdown of their time, and traces.
#include <boost/algorithm/string/join.hpp>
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

void Engine::State::end_phase(const char* name) const {
  if (!timeline) return;
  tensor::wait_for(device);
  timeline->end_phase(name);
}

void Engine::State::report_step() {
  ++unreported_steps;
  const int64_t interval = settings.steps_per_print > 0 ? settings.steps_per_print : usual_steps_per_breakdown;
  if (*steps % interval != 0 || world.rank() != 0) return;
  if (settings.steps_per_print > 0) {
    std::ostringstream line;
    line << "step " << *steps << ": skipped " << skipped_steps << ", lr " << optimizers.learning_rate(0)
         << ", gradient norm " << gradient_norm << ", loss scale " << loss_scale;
    process::print(line.str());
  }
  if (settings.prints_breakdown)
    process::print("step " + std::to_string(*steps) + ", " +
                   timeline->take_breakdown(std::exchange(unreported_steps, 0)));
}

void Engine::start_trace() { state_->start_timing().keep_events(); }

void Engine::save_trace(const std::filesystem::path& file) const {
  if (!state_->timeline) throw Error("save_trace was called without start_trace before it");
  const std::vector<std::string> ranks = tensor::gather_texts(world(), state_->timeline->events(rank()), "trace");
  tensor::together(world(), "trace", [&] {
    if (rank() != 0) return "";
    process::NewFile trace(file);
    trace.write("{\"traceEvents\": [\n" + boost::join(ranks, ",\n") + "\n]}\n");
    trace.publish();
    return "";
  });
}

}  // namespace drawbar
