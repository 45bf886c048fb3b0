#include "checkpoint/frozen_files.hpp"

#include "checkpoint/model_pieces.hpp"
#include "distributed/agreement.hpp"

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

std::vector<Manifest::File> FrozenFiles::store(const engine::ShardedModel& model, const fs::path& folder,
                                               const fs::path& draft) {
  return described_files(distributed::run_and_gather(model.world(), "frozen weights", [&] {
    const std::vector<Piece> pieces = frozen_pieces(model);
    if (pieces.empty()) return std::string();
    const std::string checksum = checksum_of_pieces(pieces);
    const fs::path file = folder / frozen_file_name(checksum);
    const bool is_whole = fs::exists(file) && (verified_ == std::pair(file, fs::last_write_time(file)) ||
                                               checksum_of_file(file) == checksum);
    if (!is_whole) {
      // The file is written in the draft and then renamed, since another run may be writing the same file.
      write_pieces(draft / file.filename(), pieces);
      fs::rename(draft / file.filename(), file);
      util::sync_folder(folder);
    }
    verified_ = {file, fs::last_write_time(file)};
    return describe_file(file, checksum);
  }));
}

std::string checksum_of_frozen(const engine::ShardedModel& model) {
  const std::vector<Piece> pieces = frozen_pieces(model);
  return pieces.empty() ? "" : checksum_of_pieces(pieces);
}

std::string describe_file(const fs::path& file, const std::string& checksum) {
  return std::to_string(fs::file_size(file)) + " " + checksum;
}

std::vector<Manifest::File> described_files(const std::vector<std::string>& texts) {
  std::vector<Manifest::File> files;
  for (const std::string& text : texts) {
    if (!text.empty()) files.push_back({std::stoull(text), text.substr(text.find(' ') + 1)});
  }
  return files;
}

}  // namespace drawbar::checkpoint
