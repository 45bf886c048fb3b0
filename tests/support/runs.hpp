// Runs `drawbar train` and reads its metrics.
#pragma once

#include <nlohmann/json.hpp>
#include <sstream>

#include "support/check.hpp"
#include "support/scratch.hpp"

namespace drawbar::test {

using Metrics = std::vector<nlohmann::json>;

// Text with enough order in it for a small model to learn.
inline std::string counting_text(size_t bytes) {
  std::string text;
  for (int n = 0; text.size() < bytes; ++n)
    text += std::to_string(n % 97) + " sheep, then " + std::to_string((n + 1) % 97) + ".\n";
  return text.substr(0, bytes);
}

// The text of every block of that language in a page of the manual.
inline std::string blocks_of(const std::string& page, const std::string& language) {
  const std::string text = read_text(source_folder() / page);
  const std::string opening = "```" + language + "\n";
  std::string blocks;
  for (size_t at = text.find(opening); at != std::string::npos; at = text.find(opening, at)) {
    at += opening.size();
    blocks += text.substr(at, text.find("```", at) - at);
  }
  return blocks;
}

inline Metrics read_metrics(const std::filesystem::path& file) {
  Metrics metrics;
  std::istringstream lines(read_text(file));
  for (std::string line; std::getline(lines, line);) metrics.push_back(nlohmann::json::parse(line));
  return metrics;
}

// Runs `drawbar train ARGUMENTS`, which must succeed.
inline Metrics train(const Scratch& scratch, const std::string& arguments) {
  const Result result =
      scratch.run("drawbar train --metrics metrics.jsonl --set communication.type=" + transport() + " " + arguments);
  REQUIRE_MESSAGE(result.status == 0, arguments, "\n", result.err);
  return read_metrics(scratch / "metrics.jsonl");
}

// At stage 3, all but the very smallest parameters are sharded.
inline std::string at_stage(int stage) {
  return " --set zero_optimization.stage=" + std::to_string(stage) +
         " --set zero_optimization.stage3_param_persistence_threshold=30 ";
}

// Checks that the losses agree to 1e-4, and the gradient norms to the relative `norm_tolerance`.
inline void check_same_course(const Metrics& metrics, const Metrics& expected, double norm_tolerance) {
  REQUIRE(metrics.size() == expected.size());
  for (size_t step = 0; step < metrics.size(); ++step) {
    CHECK(std::abs(metrics[step]["loss"].get<double>() - expected[step]["loss"].get<double>()) < 1e-4);
    CHECK(metrics[step]["grad_norm"].get<double>() == near(expected[step]["grad_norm"], norm_tolerance));
  }
  CHECK(std::abs(metrics.back()["val_loss"].get<double>() - expected.back()["val_loss"].get<double>()) < 1e-4);
}

// Writes "text.txt", and a model folder "tiny" with odd sizes that shard unevenly.
inline void write_tiny_job(const Scratch& scratch) {
  scratch.write("tiny/config.json",
                R"({"n_layer": 2, "n_head": 3, "n_embd": 21, "n_positions": 13, "vocab_size": 257})");
  scratch.write("text.txt", counting_text(9000));
}

}  // namespace drawbar::test
