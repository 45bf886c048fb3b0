#include "conformance/report.hpp"

#include <algorithm>
#include <boost/locale/encoding_utf.hpp>
#include <iomanip>
#include <nlohmann/json.hpp>
#include <sstream>

namespace drawbar::conformance {
namespace {

// Reduces the text to one line of valid UTF-8, since a plugin's messages and a file's name may hold any bytes.
std::string clean(const std::string& raw) {
  std::u32string text = boost::locale::conv::utf_to_utf<char32_t>(raw);
  std::ranges::replace_if(
      text, [](char32_t c) { return c < U' ' || (c >= 0x7F && c < 0xA0) || c == 0xFFFE || c == 0xFFFF; }, U' ');
  return boost::locale::conv::utf_to_utf<char>(text);
}

std::string for_xml(const std::string& raw) {
  std::string text;
  for (const char c : clean(raw)) {
    const bool is_markup = std::string_view("<>&\"'").find(c) != std::string_view::npos;
    text += is_markup ? "&#" + std::to_string(c) + ";" : std::string(1, c);
  }
  return text;
}

const char* name_of(Verdict verdict) { return std::array{"pass", "fail", "skip"}.at(static_cast<size_t>(verdict)); }

}  // namespace

int Report::count(Verdict verdict) const {
  return static_cast<int>(std::ranges::count(results, verdict, &Result::verdict));
}

std::string as_line(const Result& result) {
  std::ostringstream line;
  line << (result.verdict == Verdict::fail ? "FAIL" : name_of(result.verdict)) << "  " << std::left << std::setw(15)
       << result.name;
  if (result.verdict == Verdict::pass) {
    line << result.claim << (result.detail.empty() ? "" : " (" + clean(result.detail) + ")");
  } else {
    line << clean(result.detail) << (result.fix.empty() ? "" : ". Fix: " + result.fix);
  }
  return line.str();
}

std::string as_summary(const Report& report) {
  return std::to_string(report.count(Verdict::pass)) + " passed, " + std::to_string(report.count(Verdict::fail)) +
         " failed, " + std::to_string(report.count(Verdict::skip)) + " skipped";
}

std::string as_json(const Report& report) {
  nlohmann::ordered_json json{{"file", clean(report.file)},
                              {"passed", report.count(Verdict::fail) == 0 && !report.was_interrupted}};
  for (const Result& result : report.results) {
    json["checks"].push_back({{"name", result.name},
                              {"status", name_of(result.verdict)},
                              {"claim", result.claim},
                              {"detail", clean(result.detail)},
                              {"fix", result.fix},
                              {"seconds", result.seconds}});
  }
  return json.dump(2) + "\n";
}

std::string as_junit(const Report& report) {
  std::ostringstream xml;
  xml << std::fixed << std::setprecision(3)
      << "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n<testsuite name=\"" << for_xml(report.file)
      << "\" tests=\"" << report.results.size() << "\" failures=\"" << report.count(Verdict::fail)
      << "\" errors=\"0\" skipped=\"" << report.count(Verdict::skip) << "\">\n";
  for (const Result& result : report.results) {
    xml << R"(  <testcase classname="conform" name=")" << result.name << "\" time=\"" << result.seconds << "\">";
    if (result.verdict == Verdict::fail)
      xml << "<failure message=\"" << for_xml(result.detail) << "\">" << for_xml(result.fix) << "</failure>";
    if (result.verdict == Verdict::skip) xml << "<skipped message=\"" << for_xml(result.detail) << "\"/>";
    xml << "</testcase>\n";
  }
  xml << "</testsuite>\n</testsuites>\n";
  return xml.str();
}

}  // namespace drawbar::conformance
