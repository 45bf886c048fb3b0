// Validates the arguments of a collective, and derives the signature that ranks compare to detect a mismatch.
#pragma once

#include <drawbar/abi/communication.h>

#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

namespace drawbar::communication {

// What all members of a group must agree on for one collective.
struct Signature {
  int32_t kind = 0;
  drawbar_type type = 0;
  int32_t reduction = 0;
  int32_t root = 0;
  int64_t count = 0;  // the elements in one rank's part; 0 for an all-to-all
  std::array<char, 80> tag{};

  bool operator==(const Signature&) const = default;
  std::string describe() const;

  // On a mismatch, both throw an error that names the two ranks.
  void expect_same(int rank, const Signature& other, int other_rank) const;
  void expect_count(int sender, int64_t sent, int receiver, int64_t expected) const;
};

// A checked copy of a drawbar_collective.
struct Request {
  Request(const drawbar_collective& collective, int group_size, int32_t device_type = DRAWBAR_CPU);

  Signature signature;
  int64_t element_bytes = 1;
  int64_t bytes = 0;  // the size of one rank's part
  const std::byte* send;
  std::byte* receive;
  std::vector<int64_t> send_counts;
  std::vector<int64_t> receive_counts;
};

// Throws unless these are ascending ranks of a group of that size, `rank` among them.
void check_members(std::span<const int32_t> members, int rank, int size);

}  // namespace drawbar::communication
