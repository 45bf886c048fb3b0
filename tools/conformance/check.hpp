// What a conformance check is, the plugin that it tests, and the lists of checks for each kind of plugin.
#pragma once

#include <functional>
#include <vector>

#include "config/document.hpp"
#include "drawbar/config.hpp"
#include "host/instance.hpp"

namespace drawbar::conformance {

using util::Json;

// The plugin under test. It is loaded anew in each process that asks.
class Subject {
 public:
  // `params` are the user's, and `origin` names them in messages.
  Subject(std::filesystem::path file, Json params, std::string origin = "--params");

  // An optimizer class of Python has "module:Class" as its file, where a plugin has an absolute path.
  const std::filesystem::path& file() const { return file_; }
  bool is_class() const { return file_.is_relative(); }
  host::Plugin plugin() const;

  // Returns a config that selects the plugin, with a micro-batch of 1. Its options are the user's params, overridden by
  // `changes`. A required option that neither sets gets a modest value from its range.
  Config config(const Json& changes = Json::object()) const;

  // Throws InputError if the host refuses the options.
  host::Choice choice(const Json& changes = Json::object()) const;

  // Whether both the host and the plugin take these options.
  bool accepts(const Json& changes) const;

  bool is_given(const std::string& option) const { return params_.contains(option); }

 private:
  Json params(const host::Plugin& plugin, const Json& changes) const;

  std::filesystem::path file_;
  Json params_;
  std::string origin_;
};

struct Check {
  std::string name;
  std::string claim;  // what a pass shows
  std::string fix;
  std::function<std::string()> run;  // runs on each rank; it throws to fail, and may return a remark
  std::vector<int> ranks = {1};      // the world sizes to run it at
  bool is_gate = false;              // if a gate fails, the later checks are skipped
};

// Thrown by a check that this machine cannot run.
struct Skipped : Error {
  using Error::Error;
};

// This rank's GPU. Throws Skipped if there is none.
drawbar_device gpu_or_skip();

inline void expect(bool condition, const std::string& otherwise) {
  if (!condition) throw Error(otherwise);
}

// These add detail to the report in case the running check fails. `note_position` says how far it got, should it crash
// or hang. `suggest_fix` replaces its usual fix with a more specific one.
void note_position(const std::string& position);
void suggest_fix(const std::string& fix);

// A check counts as hung only when this has not been called for the whole timeout, so a busy machine fails nothing.
void note_progress();

std::string show_number(double value);

// The descriptor check adds these to its remark. That is how the process that lists the checks learns the plugin's
// capabilities, since it never loads the plugin.
constexpr const char* lazy_remark = ", lazy";
constexpr const char* cuda_remark = ", for CUDA too";

// The checks that every kind of plugin gets. `exercise` puts an instance through some ordinary work, and throws if that
// goes wrong.
Check descriptor_check(const Subject& subject);
Check exports_check(const Subject& subject);
Check options_check(const Subject& subject, std::function<void(const host::Choice&)> exercise);

std::vector<Check> optimizer_checks(const Subject& subject);
std::vector<Check> optimizer_extension_checks(const Subject& subject);
std::vector<Check> class_checks(const Subject& subject);
std::vector<Check> sparse_checks(const Subject& subject);
Check optimizer_gpu_check(const Subject& subject);
Check against_check(const Subject& subject, const std::filesystem::path& other);
Check vectors_check(const Subject& subject, const std::filesystem::path& vectors);

std::vector<Check> scheduler_checks(const Subject& subject);
std::vector<Check> curriculum_checks(const Subject& subject);
std::vector<Check> precision_checks(const Subject& subject);
std::vector<Check> sharding_checks(const Subject& subject);
std::vector<Check> communication_checks(const Subject& subject);
Check communication_gpu_check(const Subject& subject);
std::vector<Check> layer_checks(const Subject& subject);

}  // namespace drawbar::conformance
