// The format: a little-endian u64 length, a JSON header of that length, then the tensors' bytes.
#include "drawbar/safetensors.hpp"

#include <ATen/ops/empty.h>

#include <bit>
#include <fstream>

#include "checkpoint/safetensors_header.hpp"
#include "drawbar/error.hpp"
#include "drawbar/util/json.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar {
namespace {

using util::Json;

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t longest_header = 100'000'000;  // the format's own limit

constexpr size_t most_dimensions = 32;

using TypeName = std::pair<std::string_view, at::ScalarType>;
constexpr std::array type_names{TypeName{"F64", at::kDouble},
                                TypeName{"F32", at::kFloat},
                                TypeName{"F16", at::kHalf},
                                TypeName{"BF16", at::kBFloat16},
                                TypeName{"I64", at::kLong},
                                TypeName{"I32", at::kInt},
                                TypeName{"I16", at::kShort},
                                TypeName{"I8", at::kChar},
                                TypeName{"U8", at::kByte},
                                TypeName{"BOOL", at::kBool},
                                TypeName{"C64", at::kComplexFloat},
                                TypeName{"U16", at::kUInt16},
                                TypeName{"U32", at::kUInt32},
                                TypeName{"U64", at::kUInt64},
                                TypeName{"F8_E4M3", at::kFloat8_e4m3fn},
                                TypeName{"F8_E5M2", at::kFloat8_e5m2},
                                TypeName{"F8_E4M3FNUZ", at::kFloat8_e4m3fnuz},
                                TypeName{"F8_E5M2FNUZ", at::kFloat8_e5m2fnuz},
                                TypeName{"F8_E8M0", at::kFloat8_e8m0fnu}};

std::vector<uint64_t> numbers_at(const Json& entry, const char* key) {
  const Json list = entry.is_object() ? entry.value(key, Json()) : Json();
  if (!list.is_array() || list.size() > most_dimensions || !std::ranges::all_of(list, &Json::is_number_unsigned)) {
    throw InputError(std::string("has no valid ") + key);
  }
  return list;
}

SafetensorsFile::Entry parse_entry(const Json& json, uint64_t data_start, uint64_t data_bytes) {
  const std::vector<uint64_t> shape = numbers_at(json, "shape");
  const std::vector<uint64_t> range = numbers_at(json, "data_offsets");
  const auto* type = std::ranges::find_if(
      type_names, [&](const TypeName& known) { return json.value("dtype", Json()) == std::string(known.first); });
  if (type == type_names.end()) throw InputError("has a type that Drawbar does not read");
  if (range.size() != 2 || range[0] > range[1]) throw InputError("has no valid data_offsets");
  if (range[1] > data_bytes) throw InputError("lies beyond the end, so the file is cut short");
  uint64_t bytes = c10::elementSize(type->second);
  for (const uint64_t size : shape) {
    if (size > INT64_MAX || __builtin_mul_overflow(bytes, size, &bytes)) throw InputError("has an impossible shape");
  }
  if (bytes != range[1] - range[0]) throw InputError("has a shape that does not fit its bytes");
  return {type->second, {shape.begin(), shape.end()}, data_start + range[0]};
}

}  // namespace

void SafetensorsFile::read_header() {
  std::error_code error;
  const uint64_t size = std::filesystem::file_size(file_, error);
  std::ifstream stream(file_, std::ios::binary);
  uint64_t length = 0;
  if (error || !stream.read(reinterpret_cast<char*>(&length), sizeof(length)))
    throw InputError("it cannot be read, or is empty");
  if (length > longest_header) throw InputError("it is no safetensors file");
  if (length > size - sizeof(length)) throw InputError("it is cut short");
  std::string text(length, '\0');
  stream.read(text.data(), static_cast<std::streamsize>(length));

  const uint64_t data_start = sizeof(length) + length;
  const Json header = util::parse_object(text, "its header");
  for (const auto& [name, entry] : header.items()) {
    try {
      if (name != "__metadata__") entries_.emplace(name, parse_entry(entry, data_start, size - data_start));
    } catch (const InputError& fault) {
      throw InputError("the tensor " + util::quote(name) + " " + fault.what());
    }
  }
  const Json metadata = header.value("__metadata__", Json());
  for (const auto& [key, value] : metadata.items()) {
    if (value.is_string()) metadata_[key] = value;
  }
}

SafetensorsFile::SafetensorsFile(std::filesystem::path file) : file_(std::move(file)) {
  try {
    read_header();
  } catch (const InputError& fault) {
    throw InputError(file_.string() + ": " + fault.what() + "; download or save it again");
  }
}

at::Tensor SafetensorsFile::read(const std::string& name) const {
  const std::vector<int64_t>& shape = entries_.at(name).shape;
  return read(name, 0, c10::multiply_integers(shape)).view(shape);
}

at::Tensor SafetensorsFile::read(const std::string& name, int64_t first, int64_t count) const {
  const Entry& entry = entries_.at(name);
  at::Tensor tensor = at::empty({count}, entry.type);
  std::ifstream stream(file_, std::ios::binary);
  stream.seekg(static_cast<std::streamoff>(entry.offset) + (first * tensor.element_size()));
  if (!stream.read(static_cast<char*>(tensor.data_ptr()), static_cast<std::streamsize>(tensor.nbytes()))) {
    throw InputError(file_.string() + ": cannot read the tensor " + util::quote(name));
  }
  return tensor;
}

std::string checkpoint::safetensors_header(const std::filesystem::path& file,
                                           const std::vector<SafetensorsWriter::Heading>& headings,
                                           const std::map<std::string, std::string>& metadata) {
  Json header{{"__metadata__", metadata}};
  for (int64_t end = 0; const SafetensorsWriter::Heading& heading : headings) {
    const auto* type = std::ranges::find(type_names, heading.type, &TypeName::second);
    if (type == type_names.end())
      throw InputError(util::quote(heading.name) + " is of the type " + c10::toString(heading.type) +
                       ", which cannot be saved; convert it");
    const int64_t start = end;
    end += c10::multiply_integers(heading.shape) * static_cast<int64_t>(c10::elementSize(heading.type));
    header[heading.name] = {{"dtype", type->first}, {"shape", heading.shape}, {"data_offsets", {start, end}}};
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t length = text.size();
  if (length > longest_header) throw Error(file.string() + ": there are too many tensors for one safetensors file");
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + text;
}

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& file, const std::vector<Heading>& headings,
                                     const std::map<std::string, std::string>& metadata)
    : file_(file) {
  const std::string header = checkpoint::safetensors_header(file, headings, metadata);
  write(std::as_bytes(std::span(header)));
}

void SafetensorsWriter::append(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.detach().cpu().contiguous();
  write({static_cast<const std::byte*>(dense.const_data_ptr()), dense.nbytes()});
}

void SafetensorsWriter::write(std::span<const std::byte> bytes) {
  checksum_.add(bytes);
  file_.write(bytes);
}

std::string SafetensorsWriter::publish() {
  file_.publish();
  return checksum_.text();
}

}  // namespace drawbar
