// The format: a little-endian u64 length, a JSON header of that length, then the tensors' bytes.
#include "checkpoint/safetensors.hpp"

#include <ATen/ops/empty.h>

#include <bit>
#include <fstream>
#include <nlohmann/json.hpp>

#include "drawbar/error.hpp"
#include "process/log.hpp"

namespace drawbar::checkpoint {
namespace {

using Json = nlohmann::json;

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t longest_header = 100'000'000;  // the format's own limit
constexpr int deepest_nesting = 8;
constexpr size_t most_dimensions = 32;

Json parse_header(const std::string& text) {
  const auto limit_depth = [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    if (depth > deepest_nesting) throw InputError("its header is nested too deeply");
    return true;
  };
  Json header = Json::parse(text, limit_depth, false);
  if (!header.is_object()) throw InputError("its header is not a JSON object");
  return header;
}

std::vector<uint64_t> numbers_at(const Json& entry, const char* key) {
  const Json list = entry.is_object() ? entry.value(key, Json()) : Json();
  if (!list.is_array() || list.size() > most_dimensions || !std::ranges::all_of(list, &Json::is_number_unsigned)) {
    throw InputError(std::string("has no valid ") + key);
  }
  return list;
}

SafetensorsFile::Entry parse_entry(const Json& json, uint64_t data_start, uint64_t data_bytes) {
  static const std::map<Json, at::ScalarType> types{
      {"F64", at::kDouble}, {"F32", at::kFloat}, {"F16", at::kHalf}, {"BF16", at::kBFloat16}, {"I64", at::kLong},
      {"I32", at::kInt},    {"I16", at::kShort}, {"I8", at::kChar},  {"U8", at::kByte},       {"BOOL", at::kBool}};
  const std::vector<uint64_t> shape = numbers_at(json, "shape");
  const std::vector<uint64_t> range = numbers_at(json, "data_offsets");
  const auto type = types.find(json.value("dtype", Json()));
  if (type == types.end()) throw InputError("has a type that Drawbar does not read");
  if (range.size() != 2 || range[0] > range[1]) throw InputError("has no valid data_offsets");
  if (range[1] > data_bytes) throw InputError("lies beyond the end, so the file is cut short");
  uint64_t bytes = c10::elementSize(type->second);
  for (const uint64_t size : shape) {
    if (size > INT64_MAX || __builtin_mul_overflow(bytes, size, &bytes)) throw InputError("has an impossible shape");
  }
  if (bytes != range[1] - range[0]) throw InputError("has a shape that does not fit its bytes");
  return {type->second, {shape.begin(), shape.end()}, data_start + range[0]};
}

std::map<std::string, SafetensorsFile::Entry> read_entries(const std::filesystem::path& file) {
  std::error_code error;
  const uint64_t size = std::filesystem::file_size(file, error);
  std::ifstream stream(file, std::ios::binary);
  uint64_t length = 0;
  if (error || !stream.read(reinterpret_cast<char*>(&length), sizeof(length)))
    throw InputError("it cannot be read, or is empty");
  if (length > longest_header) throw InputError("it is no safetensors file");
  if (length > size - sizeof(length)) throw InputError("it is cut short");
  std::string text(length, '\0');
  stream.read(text.data(), static_cast<std::streamsize>(length));

  const uint64_t data_start = sizeof(length) + length;
  const Json header = parse_header(text);
  std::map<std::string, SafetensorsFile::Entry> entries;
  for (const auto& [name, entry] : header.items()) {
    try {
      if (name != "__metadata__") entries.emplace(name, parse_entry(entry, data_start, size - data_start));
    } catch (const InputError& fault) {
      throw InputError("the tensor " + process::quote(name) + " " + fault.what());
    }
  }
  return entries;
}

}  // namespace

SafetensorsFile::SafetensorsFile(std::filesystem::path file) : file_(std::move(file)) {
  try {
    entries_ = read_entries(file_);
  } catch (const InputError& fault) {
    throw InputError(file_.string() + ": " + fault.what() + "; download or save it again");
  }
}

at::Tensor SafetensorsFile::read(const std::string& name) const {
  const Entry& entry = entries_.at(name);
  at::Tensor tensor = at::empty(entry.shape, entry.type);
  std::ifstream stream(file_, std::ios::binary);
  stream.seekg(static_cast<std::streamoff>(entry.offset));
  if (!stream.read(static_cast<char*>(tensor.data_ptr()), static_cast<std::streamsize>(tensor.nbytes()))) {
    throw InputError(file_.string() + ": cannot read the tensor " + process::quote(name));
  }
  return tensor;
}

}  // namespace drawbar::checkpoint
