// Each record is an Event of protocol buffers, in a TFRecord frame. The few fields are written by hand, since a second
// protobuf library would clash with the one in LibTorch.
#include "report/events.hpp"

#include <bit>
#include <boost/crc.hpp>

namespace drawbar::report {
namespace {

enum class Wire : uint8_t { varint = 0, eight_bytes = 1, text = 2, four_bytes = 5 };

std::string bytes_of(auto value) { return {reinterpret_cast<const char*>(&value), sizeof(value)}; }

std::string varint(uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7U) bytes += static_cast<char>(number | 0x80U);
  return bytes + static_cast<char>(number);
}

std::string field(unsigned number, Wire wire, const std::string& bytes) {
  return varint((number << 3U) | static_cast<unsigned>(wire)) + (wire == Wire::text ? varint(bytes.size()) : "") +
         bytes;
}

std::string with_checksum(const std::string& bytes) {
  boost::crc_optimal<32, 0x1EDC6F41, 0xFFFFFFFF, 0xFFFFFFFF, true, true> castagnoli;
  castagnoli.process_bytes(bytes.data(), bytes.size());
  return bytes + bytes_of(std::rotr(static_cast<uint32_t>(castagnoli.checksum()), 15) + 0xA282EAD8U);
}

std::string event(double seconds, int64_t step, const std::string& content) {
  const std::string message = field(1, Wire::eight_bytes, bytes_of(seconds)) +
                              (step != 0 ? field(2, Wire::varint, varint(static_cast<uint64_t>(step))) : "") + content;
  return with_checksum(bytes_of(uint64_t{message.size()})) + with_checksum(message);
}

}  // namespace

std::string opening_events(double seconds, int64_t step) {
  const std::string session_start = field(7, Wire::text, field(1, Wire::varint, varint(1)));
  return event(seconds, 0, field(3, Wire::text, "brain.Event:2")) + event(seconds, step, session_start);
}

std::string scalar_event(double seconds, int64_t step, const std::string& tag, double value) {
  const std::string entry = field(1, Wire::text, tag) + field(2, Wire::four_bytes, bytes_of(static_cast<float>(value)));
  return event(seconds, step, field(5, Wire::text, field(1, Wire::text, entry)));
}

}  // namespace drawbar::report
