#include "conformance/conform.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <mutex>

#include "config/hjson.hpp"
#include "conformance/check.hpp"
#include "conformance/report.hpp"
#include "drawbar/plugins.hpp"
#include "drawbar/util/log.hpp"
#include "drawbar/world.hpp"
#include "launcher/launcher.hpp"

namespace drawbar::conformance {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

// An optimizer class has "module:Class" in place of a file.
fs::path find_file(const std::string& name_or_file) {
  if (is_class_reference(name_or_file)) return name_or_file;
  if (name_or_file.find_first_of("/.") != std::string::npos) {
    if (std::error_code absent; fs::is_regular_file(name_or_file, absent)) return fs::absolute(name_or_file);
    throw InputError(name_or_file + ": there is no such file; give a plugin's .so file, its name, or MODULE:CLASS");
  }
  const std::string name = plugin_named(name_or_file);
  if (const auto reference = optimizer_class_named(name)) return *reference;
  const std::vector<fs::path> files = plugin_files(name);
  if (files.size() == 1) return files[0];
  throw InputError("plugins of several kinds are named " + util::quote(name_or_file) +
                   "; give one of these files: " + util::listed(std::vector<std::string>(files.begin(), files.end())));
}

// What the ranks of a check tell the process that forked them.
struct SharedState {
  std::atomic<int> finished_ranks;
  std::atomic<bool> was_skipped;
  std::atomic<bool> has_progressed;
  std::array<char, 512> remark;
  std::array<char, 512> position;
  std::array<char, 512> fix;
};

// Set in the processes that run a check.
SharedState* running_check = nullptr;

void tell_runner(std::array<char, 512> SharedState::* field, const std::string& text) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (running_check == nullptr || rank() != 0) return;
  std::array<char, 512>& letters = running_check->*field;
  letters.at(text.copy(letters.data(), letters.size() - 1)) = '\0';
}

class CheckRunner {
 public:
  CheckRunner(const Request& request, const fs::path& file, std::ostream& lines)
      : timeout_(request.timeout), lines_(&lines), report_{file.string(), {}} {
    auto* shared = static_cast<SharedState*>(
        mmap(nullptr, sizeof(SharedState), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    if (shared == MAP_FAILED) throw Error("cannot map memory for the checks");
    shared_ = {std::construct_at(shared), [](SharedState* state) { munmap(state, sizeof(SharedState)); }};
  }

  const Report& report() const { return report_; }
  int exit_status() const { return exit_status_; }

  const Result& run(const Check& check) {
    Result& result = report_.results.emplace_back(check.name, check.claim, Verdict::skip, reason_to_skip_);
    const auto began = Clock::now();
    if (reason_to_skip_.empty()) judge(check, result);
    result.seconds = std::chrono::duration<double>(Clock::now() - began).count();
    *lines_ << as_line(result) << '\n' << std::flush;
    return result;
  }

 private:
  void judge(const Check& check, Result& result) {
    for (const int ranks : check.ranks) {
      const launcher::Outcome outcome = run_on(ranks, check);
      if (outcome.exit_status == 0 && shared_->was_skipped) {
        result.detail = shared_->remark.data();
        // If even the first check was skipped, nothing has been checked, so the exit status is not 0.
        if (report_.results.size() == 1) exit_status_ = util::exit_bad_input;
        return;
      }
      if (outcome.exit_status == 0) continue;
      if (outcome.was_interrupted) {
        result.detail = reason_to_skip_ = outcome.message;
        exit_status_ = outcome.exit_status;
        report_.was_interrupted = true;
        return;
      }
      result.verdict = Verdict::fail;
      result.detail = (ranks > 1 ? "on " + std::to_string(ranks) + " ranks: " : "") + outcome.message;
      result.fix = shared_->fix[0] != '\0' ? shared_->fix.data() : check.fix;

      if (check.is_gate) reason_to_skip_ = "not run, since " + check.name + " failed";
      const bool is_refusal = report_.results.size() == 1 && outcome.exit_status == util::exit_bad_input;
      exit_status_ = is_refusal ? outcome.exit_status : util::exit_failure;
      return;
    }
    result.verdict = Verdict::pass;
    result.detail = shared_->remark.data();
  }

  launcher::Outcome run_on(int ranks, const Check& check) const {
    shared_->finished_ranks = 0;
    shared_->was_skipped = false;
    shared_->remark = shared_->position = shared_->fix = {};
    const auto body = [&] {
      dup2(STDERR_FILENO, STDOUT_FILENO);  // a plugin's own prints must not end up in the report
      util::mute_notes();
      running_check = shared_.get();
      std::string remark;
      try {
        remark = check.run();
      } catch (const Skipped& reason) {
        remark = reason.what();
        shared_->was_skipped = true;
      }
      tell_runner(&SharedState::remark, remark);
      ++shared_->finished_ranks;
      return 0;
    };
    launcher::Outcome outcome = launcher::run_ranks(ranks, body, std::chrono::duration<double>(timeout_),
                                                    [&] { return shared_->has_progressed.exchange(false); });
    if (outcome.timed_out)
      outcome.message = "it hung: no step or result within " + show_number(timeout_) + " s (see --timeout)";
    if (outcome.has_crashed) outcome.message = "it crashed: " + outcome.message;
    if ((outcome.timed_out || outcome.has_crashed) && shared_->position[0] != '\0')
      outcome.message += std::string(", ") + shared_->position.data();
    if (outcome.exit_status == 0 && shared_->finished_ranks < ranks)
      outcome = {util::exit_failure, "it ended the process"};
    return outcome;
  }

  double timeout_;
  std::ostream* lines_;
  Report report_;
  std::shared_ptr<SharedState> shared_;
  std::string reason_to_skip_;
  int exit_status_ = 0;
};

// Returns the checks for a kind of plugin. `remark` comes from the descriptor check, and lists its capabilities.
std::vector<Check> checks_of(const std::string& kind, const std::string& remark, const Subject& subject) {
  if (subject.is_class()) return class_checks(subject);
  if (kind == "scheduler") return scheduler_checks(subject);
  if (kind == "curriculum") return curriculum_checks(subject);
  if (kind == "precision") return precision_checks(subject);
  if (kind == "layer") return layer_checks(subject);
  if (kind == "sharding") return sharding_checks(subject);
  const bool is_optimizer = kind == "optimizer";
  std::vector<Check> checks = is_optimizer ? optimizer_checks(subject) : communication_checks(subject);
  if (is_optimizer) std::ranges::copy(optimizer_extension_checks(subject), std::back_inserter(checks));
  if (remark.find(lazy_remark) != std::string::npos) {
    std::ranges::copy(sparse_checks(subject), std::back_inserter(checks));
  } else if (remark.ends_with(cuda_remark)) {
    checks.push_back(is_optimizer ? optimizer_gpu_check(subject) : communication_gpu_check(subject));
  }
  return checks;
}

std::vector<Check> chosen(std::vector<Check> checks, const std::vector<std::string>& only) {
  std::vector<std::string> names{"descriptor", "exports"};
  for (const Check& check : checks) names.emplace_back(check.name);
  for (const std::string& name : only) {
    if (std::ranges::count(names, name) == 0)
      throw InputError("--only: this plugin has no check " + util::quote(name) + "; it has " + util::listed(names));
  }
  std::erase_if(checks, [&](const Check& check) { return !only.empty() && std::ranges::count(only, check.name) == 0; });
  return checks;
}

// A report replaces only an empty file or one that starts as such a report does.
void check_report_file(const std::optional<fs::path>& file, const std::string& start) {
  if (!file || file->empty()) return;
  std::string existing(start.size(), '\0');
  if (fs::is_regular_file(*file) && fs::file_size(*file) > 0) {
    std::ifstream(*file).read(existing.data(), std::ssize(existing));
    if (existing != start) throw InputError(file->string() + ": it exists and is no earlier report; name another file");
  }
  if (!std::ofstream(*file, std::ios::app))
    throw InputError(file->string() + ": cannot write the report; name another file");
}

void write_report(const std::optional<fs::path>& file, const std::string& text) {
  if (!file) return;
  if (file->empty()) {
    std::cout << text;
  } else if (!(std::ofstream(*file) << text << std::flush)) {
    throw Error(file->string() + ": cannot write the report");
  }
}

}  // namespace

bool is_class_reference(const std::string& word) {
  std::error_code absent;
  return std::ranges::count(word, ':') == 1 && word.find_first_of("/{} \"'") == std::string::npos &&
         !fs::exists(word, absent);
}

void note_progress() {
  if (running_check != nullptr) running_check->has_progressed = true;
}

void note_position(const std::string& position) { tell_runner(&SharedState::position, position); }
void suggest_fix(const std::string& fix) { tell_runner(&SharedState::fix, fix); }

int run(const Request& request) {
  // On a busy machine, threads that spin between small operations make a check many times slower.
  setenv("OMP_WAIT_POLICY", "passive", 0);
  const Subject subject(find_file(request.name_or_file), config::parse_hjson(request.params, "--params").root);
  std::vector<Check> comparisons;
  if (request.against) comparisons.push_back(against_check(subject, find_file(*request.against)));
  if (request.vectors) comparisons.push_back(vectors_check(subject, *request.vectors));
  if (request.json && request.json == request.junit)
    throw InputError("--json and --junit go to the same place; give one a file of its own");
  check_report_file(request.json, "{\n  \"file\":");
  check_report_file(request.junit, "<?xml");

  std::ostream& lines = request.json == "" || request.junit == "" ? std::cerr : std::cout;
  CheckRunner runner(request, subject.file(), lines);
  if (const Result descriptor = runner.run(descriptor_check(subject)); descriptor.verdict == Verdict::pass) {
    const std::string kind = descriptor.detail.substr(0, descriptor.detail.find(' '));
    if (kind != "optimizer" && !comparisons.empty())
      throw InputError("--against and --vectors are for optimizers, and this is a " + kind);
    if (!subject.is_class()) runner.run(exports_check(subject));
    std::vector<Check> checks = checks_of(kind, descriptor.detail, subject);
    checks.insert(checks.end(), comparisons.begin(), comparisons.end());
    for (const Check& check : chosen(checks, request.only)) runner.run(check);
  }
  lines << as_summary(runner.report()) << '\n';
  write_report(request.json, as_json(runner.report()));
  write_report(request.junit, as_junit(runner.report()));
  return runner.exit_status();
}

}  // namespace drawbar::conformance
