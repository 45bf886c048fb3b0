// doctest, and checks that run on several ranks.
#pragma once

// LibTorch has a CHECK of its own, which would otherwise win or lose by the order of the includes.
#include <c10/util/Logging.h>
#undef CHECK
#include <doctest/doctest.h>

#include <functional>
#include <ostream>
#include <string>

#include "launcher/launcher.hpp"

namespace drawbar::test {

// Runs `body` in that many real processes. Its failed checks, exceptions and hangs fail the test.
void on_ranks(int ranks, const std::function<void()>& body);

// Runs `body` on that many ranks and returns the outcome, for runs that are meant to fail.
launcher::Outcome outcome_on_ranks(int ranks, const std::function<void()>& body);

template <class Exception>
std::string message_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const Exception& error) {
    return error.what();
  }
  return "nothing was thrown";
}

// For CHECK(text == has("part")), which shows both sides on failure.
struct Has {
  std::string part;
  friend bool operator==(const std::string& text, const Has& has) { return text.find(has.part) != std::string::npos; }
  friend std::ostream& operator<<(std::ostream& out, const Has& has) { return out << "..." << has.part << "..."; }
};
inline Has has(std::string part) { return {std::move(part)}; }

// Polls the condition, and returns whether it came true within half a minute.
bool eventually(const std::function<bool()>& condition);

int count_of(const std::string& part, const std::string& text);

// Compares with a purely relative tolerance. doctest's default also allows that much absolutely.
inline doctest::Approx near(double value, double tolerance) {
  return doctest::Approx(value).epsilon(tolerance).scale(1e-30);
}

}  // namespace drawbar::test
