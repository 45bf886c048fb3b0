// Each parser as a function of bytes. It may refuse them with InputError; anything else that it throws is a fault.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace drawbar::test {

struct FuzzTarget {
  // The parser under test. It may write files into the folder.
  void (*parse)(const std::string& bytes, const std::filesystem::path& folder);

  // Valid inputs, from which mutation starts.
  std::vector<std::string> seeds;
};

std::map<std::string, FuzzTarget> fuzz_targets(const std::filesystem::path& source,
                                               const std::filesystem::path& folder);

// Returns true if the parser accepted the bytes.
bool run_target(const FuzzTarget& target, const std::string& bytes, const std::filesystem::path& folder);

}  // namespace drawbar::test
