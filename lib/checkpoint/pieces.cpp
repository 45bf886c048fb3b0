#include "checkpoint/pieces.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include "checkpoint/safetensors_header.hpp"
#include "drawbar/util/json.hpp"
#include "drawbar/util/log.hpp"
#include "tensor/disk.hpp"

namespace drawbar::checkpoint {
namespace {

using util::Json;
using Sizes = std::vector<int64_t>;

bool is_valid(const Piece& piece, int64_t count) {
  constexpr int64_t most = int64_t{1} << 56;
  const auto is_in_range = [](int64_t number) { return number >= 0 && number <= most; };
  int64_t box = 1;
  for (const int64_t size : piece.shape) {
    if (!is_in_range(size) || __builtin_mul_overflow(box, size, &box)) return false;
  }
  return piece.offsets.size() == piece.shape.size() && std::ranges::all_of(piece.offsets, is_in_range) &&
         is_in_range(box) && piece.first >= 0 && piece.first <= box - count;
}

bool is_same_box(const Piece& a, const Piece& b) { return a.offsets == b.offsets && a.shape == b.shape; }

// A line is a row of a box along its last dimension. Returns the index in `to`'s box of line `line` of `from`'s box, if
// it lies in both.
std::optional<int64_t> same_line(int64_t line, const Piece& from, const Piece& to) {
  int64_t found = 0;
  int64_t stride = 1;
  for (size_t d = from.shape.size() - 1; d-- > 0;) {
    const int64_t place = from.offsets[d] + (line % from.shape[d]) - to.offsets[d];
    if (place < 0 || place >= to.shape[d]) return std::nullopt;
    found += place * stride;
    stride *= to.shape[d];
    line /= from.shape[d];
  }
  return found;
}

auto headings_and_places(const std::vector<Piece>& pieces) {
  std::vector<SafetensorsWriter::Heading> headings;
  std::map<std::string, std::string> places;
  for (const Piece& piece : pieces) {
    headings.push_back({piece.tensor + "/" + piece.slot + "/" + std::to_string(piece.first),
                        piece.values.scalar_type(),
                        {piece.values.numel()}});
    places[headings.back().name] = Json{{"tensor", piece.tensor}, {"slot", piece.slot},   {"offsets", piece.offsets},
                                        {"shape", piece.shape},   {"first", piece.first}, {"schema", piece.schema}}
                                       .dump();
  }
  return std::pair(headings, places);
}

void for_each_in_memory(const std::vector<Piece>& pieces, const std::function<void(const at::Tensor&)>& visit) {
  std::vector<tensor::Job> jobs(pieces.size());
  std::ranges::transform(pieces, jobs.begin(), [](const Piece& piece) { return tensor::Job{{piece.values}}; });
  tensor::run_jobs(jobs, [&](size_t /*first*/, const std::vector<std::vector<at::Tensor>>& values) {
    for (const std::vector<at::Tensor>& job : values) visit(job[0].cpu());
  });
}

// The pages of a mapped file count as the process's memory once they have been read, until they are given back.
void give_pages_back(const at::Tensor& mapped) {
  const auto page = static_cast<size_t>(getpagesize());
  void* start = mapped.data_ptr();
  size_t bytes = mapped.nbytes();
  if (std::align(page, page, start, bytes) != nullptr) madvise(start, bytes / page * page, MADV_DONTNEED);
}

}  // namespace

std::string write_pieces(const std::filesystem::path& file, const std::vector<Piece>& pieces) {
  const auto [headings, places] = headings_and_places(pieces);
  SafetensorsWriter writer(file, headings, places);
  for_each_in_memory(pieces, [&](const at::Tensor& values) { writer.append(values); });
  return writer.publish();
}

std::string checksum_of_pieces(const std::vector<Piece>& pieces) {
  const auto [headings, places] = headings_and_places(pieces);
  util::Checksum checksum;
  checksum.add(safetensors_header("the checkpoint", headings, places));
  for_each_in_memory(pieces, [&](const at::Tensor& values) {
    checksum.add(std::span(static_cast<const std::byte*>(values.const_data_ptr()), values.nbytes()));
  });
  return checksum.text();
}

void PieceReader::add_pieces(const std::filesystem::path& file) {
  const SafetensorsFile& opened = files_.emplace_back(file);
  for (const auto& [key, entry] : opened.entries()) {
    const std::string what = file.string() + ": the place of " + util::quote(key);
    try {
      const Json place = util::parse_object(opened.metadata().at(key), what);
      const Piece piece{place.at("tensor"),
                        place.at("slot"),
                        place.at("offsets").get<Sizes>(),
                        place.at("shape").get<Sizes>(),
                        place.at("first"),
                        {},
                        place.at("schema")};
      if (entry.shape.size() != 1 || !is_valid(piece, entry.shape[0])) throw Error("unsound");
      add_from(opened, key, piece);
    } catch (const std::exception&) {
      throw InputError(what + " is missing or impossible, so the file is damaged; use another checkpoint");
    }
  }
}

const SafetensorsFile& PieceReader::add_plain(const std::filesystem::path& file) {
  const SafetensorsFile& opened = files_.emplace_back(file);
  for (const auto& [name, entry] : opened.entries())
    add_from(opened, name, {name, values_slot, Sizes(entry.shape.size()), entry.shape, 0, {}});
  return opened;
}

void PieceReader::add_from(const SafetensorsFile& file, const std::string& key, const Piece& piece) {
  folder_ = file.path().parent_path();
  const SafetensorsFile::Entry& entry = file.entries().at(key);
  const auto read_part = [&file, key](int64_t first, int64_t count) { return file.read(key, first, count); };
  stored_.emplace(std::pair(piece.tensor, piece.slot),
                  Stored{piece, c10::multiply_integers(entry.shape), entry.type, read_part});
}

void PieceReader::add_in_memory(const Piece& piece, bool is_mapped, const std::filesystem::path& checkpoint) {
  folder_ = checkpoint;
  if (!is_valid(piece, piece.values.numel()))
    throw InputError(checkpoint.string() + ": it has more of " + util::quote(piece.tensor) + " than fits its shape");
  const auto read_part = [values = piece.values, is_mapped](int64_t first, int64_t count) {
    const at::Tensor part = values.reshape(-1).narrow(0, first, count);
    at::Tensor copy = part.clone();
    if (is_mapped && values.is_contiguous()) give_pages_back(part);
    return copy;
  };
  stored_.emplace(std::pair(piece.tensor, piece.slot),
                  Stored{piece, piece.values.numel(), piece.values.scalar_type(), read_part});
}

std::vector<std::string> PieceReader::state_slots_of(const std::string& tensor) const {
  std::vector<std::string> slots;
  for (auto found = stored_.lower_bound({tensor, std::string(state_prefix)});
       found != stored_.end() && found->first.first == tensor && found->first.second.starts_with(state_prefix);
       found = stored_.upper_bound(found->first)) {
    slots.push_back(found->first.second.substr(state_prefix.size()));
  }
  return slots;
}

std::optional<std::string> PieceReader::schema_of(const std::string& tensor, const std::string& slot) const {
  const auto found = stored_.find({tensor, slot});
  return found != stored_.end() ? std::optional(found->second.piece.schema) : std::nullopt;
}

std::optional<std::string> PieceReader::state_schema_of(const std::string& tensor) const {
  const std::vector<std::string> slots = state_slots_of(tensor);
  return slots.empty() ? std::nullopt : schema_of(tensor, std::string(state_prefix) + slots[0]);
}

std::optional<Sizes> PieceReader::shape_of(const std::string& tensor, const std::string& slot) const {
  const auto found = stored_.find({tensor, slot});
  return found != stored_.end() ? std::optional(found->second.piece.shape) : std::nullopt;
}

at::ScalarType PieceReader::type_of(const std::string& tensor) const {
  const auto found = stored_.find({tensor, values_slot});
  return found != stored_.end() ? found->second.type : at::kFloat;
}

bool PieceReader::holds(const Piece& wanted) const {
  const auto found = stored_.find({wanted.tensor, wanted.slot});
  return found != stored_.end() && is_same_box(found->second.piece, wanted);
}

void PieceReader::read(const Piece& wanted) const {
  if (wanted.values.numel() == 0) return;
  if (tensor::is_on_disk(wanted.values)) {
    return tensor::change(wanted.values, false, [&](const at::Tensor& part, int64_t first) {
      read({wanted.tensor, wanted.slot, wanted.offsets, wanted.shape, wanted.first + first, part});
    });
  }
  if (!wanted.values.is_cpu()) {
    Piece on_host = wanted;
    on_host.values = wanted.values.new_empty(wanted.values.sizes(), wanted.values.options().device(at::kCPU));
    read(on_host);
    wanted.values.copy_(on_host.values);
    return;
  }
  int64_t copied = 0;
  for (auto [entry, end] = stored_.equal_range({wanted.tensor, wanted.slot}); entry != end; ++entry) {
    const Stored& stored = entry->second;
    if (stored.piece.shape.size() != wanted.shape.size()) continue;
    copied +=
        is_same_box(stored.piece, wanted) ? copy_from_same_box(stored, wanted) : copy_from_other_box(stored, wanted);
  }
  if (copied == wanted.values.numel()) return;
  throw InputError(folder_.string() + ": its files do not hold each element of " + util::quote(wanted.tensor) + " (" +
                   wanted.slot + ") once; use another checkpoint");
}

int64_t PieceReader::copy_from_same_box(const Stored& stored, const Piece& wanted) {
  const int64_t first = std::max(stored.piece.first, wanted.first);
  const int64_t count = std::min(stored.piece.first + stored.count, wanted.first + wanted.values.numel()) - first;
  if (count <= 0) return 0;
  wanted.values.narrow(0, first - wanted.first, count).copy_(stored.read(first - stored.piece.first, count));
  return count;
}

// Copies the overlap of two different boxes, line by line. The stored elements are read ahead in large chunks.
int64_t PieceReader::copy_from_other_box(const Stored& stored, const Piece& wanted) {
  constexpr int64_t chunk = int64_t{1} << 20;
  const Piece& source = stored.piece;
  const int64_t width = wanted.shape.back();
  const int64_t shift = wanted.offsets.back() - source.offsets.back();
  const int64_t end = wanted.first + wanted.values.numel();
  const int64_t bytes = wanted.values.element_size();
  at::Tensor loaded;
  int64_t loaded_first = 0;
  int64_t copied = 0;
  for (int64_t line = wanted.first / width; line * width < end; ++line) {
    const std::optional<int64_t> source_line = same_line(line, wanted, source);
    if (!source_line) continue;
    // Column c of the line is element `here` + c of the wanted values, and `there` + c of the stored ones.
    const int64_t here = (line * width) - wanted.first;
    const int64_t there = (*source_line * source.shape.back()) + shift - source.first;
    const int64_t low = std::max({int64_t{0}, -here, -there, -shift});
    const int64_t high =
        std::min({width, wanted.values.numel() - here, stored.count - there, source.shape.back() - shift});
    if (low >= high) continue;
    if (!loaded.defined() || there + high > loaded_first + loaded.numel()) {
      loaded_first = there + low;
      loaded = stored.read(loaded_first, std::min(std::max(chunk, high - low), stored.count - loaded_first))
                   .to(wanted.values.scalar_type());
    }
    std::memcpy(static_cast<std::byte*>(wanted.values.data_ptr()) + ((here + low) * bytes),
                static_cast<const std::byte*>(loaded.const_data_ptr()) + ((there + low - loaded_first) * bytes),
                static_cast<size_t>((high - low) * bytes));
    copied += high - low;
  }
  return copied;
}

}  // namespace drawbar::checkpoint
