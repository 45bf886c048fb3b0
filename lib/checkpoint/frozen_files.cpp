#include "checkpoint/frozen_files.hpp"

#include "checkpoint/model_pieces.hpp"

namespace drawbar::checkpoint {
namespace {

namespace fs = std::filesystem;

std::vector<Piece> frozen_pieces(const engine::ShardedModel& model) {
  std::vector<Piece> pieces;
  for (const engine::LocalTensor& local : model.parameters().local_tensors()) {
    if (const std::vector<engine::Slice>* slices = model.frozen_weights().slices_of(local)) {
      for (const engine::Slice& slice : *slices) {
        if (slice.is_primary) pieces.push_back(piece_of(local, slice));
      }
    } else if (is_stored_once(local) && local.replicas->rank() == 0) {
      pieces.push_back(piece_of(local, values_slot));
    }
  }
  return pieces;
}

}  // namespace

std::string FrozenFiles::store(const engine::ShardedModel& model, const fs::path& draft,
                               const std::vector<fs::path>& earlier) {
  const std::vector<Piece> pieces = frozen_pieces(model);
  if (pieces.empty()) return "";
  const std::string checksum = checksum_of_pieces(pieces);
  const fs::path file = draft / frozen_file_name(checksum);
  if (!link(checksum, draft, earlier)) {
    write_pieces(file, pieces);
    verified_[checksum] = fs::last_write_time(file);
  }
  return describe_file(file, checksum);
}

bool FrozenFiles::link(const std::string& checksum, const fs::path& draft, const std::vector<fs::path>& earlier) {
  const fs::path file = draft / frozen_file_name(checksum);
  for (const fs::path& checkpoint : earlier) {
    const std::optional<fs::path> found = find_frozen_file(checkpoint, {.checksum = checksum});
    if (!found) continue;
    std::error_code error;
    fs::create_hard_link(*found, file, error);
    if (error) continue;
    const fs::file_time_type time = fs::last_write_time(file);
    if (verified_[checksum] == time || checksum_of_file(file) == checksum) {
      verified_[checksum] = time;
      return true;
    }
    fs::remove(file);
  }
  return false;
}

std::string checksum_of_frozen(const engine::ShardedModel& model) {
  const std::vector<Piece> pieces = frozen_pieces(model);
  return pieces.empty() ? "" : checksum_of_pieces(pieces);
}

std::string describe_file(const fs::path& file, const std::string& checksum) {
  return std::to_string(fs::file_size(file)) + "-" + checksum;
}

std::vector<Manifest::File> described_files(const std::vector<std::string>& texts) {
  std::vector<Manifest::File> files;
  for (const std::string& text : texts) {
    if (!text.empty()) files.push_back({std::stoull(text), text.substr(text.find('-') + 1)});
  }
  return files;
}

}  // namespace drawbar::checkpoint
