// The results of the conformance checks, and their output as text, JSON and JUnit XML.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace drawbar::conformance {

enum class Verdict : uint8_t { pass, fail, skip };

struct Result {
  std::string name;
  std::string claim;
  Verdict verdict = Verdict::skip;
  std::string detail;  // a remark, what went wrong, or why it did not run
  std::string fix;     // empty unless it failed
  double seconds = 0;
};

struct Report {
  std::string file;
  std::vector<Result> results;
  bool was_interrupted = false;

  int count(Verdict verdict) const;
};

std::string as_line(const Result& result);
std::string as_summary(const Report& report);
std::string as_json(const Report& report);
std::string as_junit(const Report& report);

}  // namespace drawbar::conformance
