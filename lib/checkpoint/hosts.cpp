#include "checkpoint/hosts.hpp"

#include <ATen/ops/from_blob.h>

#include <fstream>
#include <random>

#include "distributed/agreement.hpp"
#include "drawbar/util/files.hpp"
#include "drawbar/util/json.hpp"
#include "drawbar/util/log.hpp"
#include "tensor/messages.hpp"

namespace drawbar::checkpoint {
namespace {

namespace fs = std::filesystem;
using distributed::run_and_gather;

// Returns the first rank for which the condition holds, or the world size.
int first_rank_where(const ProcessGroup& world, bool holds, const std::string& tag) {
  return world.size() - static_cast<int>(tensor::largest_of(world, holds ? world.size() - world.rank() : 0, tag));
}

// Broadcasts the file in blocks, and writes it to `copy` if that is given. A rank that fails still takes part to the
// end, so that the others are not left waiting.
void send_file(const ProcessGroup& world, const StoredFile& stored, int sender, const std::optional<fs::path>& copy) {
  constexpr uint64_t block_bytes = uint64_t{16} << 20U;
  const auto& [file, expected] = stored;
  std::exception_ptr failure;
  const auto attempt = [&](const std::function<void()>& work) {
    try {
      if (copy && !failure) work();
    } catch (const Error&) {
      failure = std::current_exception();
    }
  };
  std::ifstream source;
  if (world.rank() == sender) source.open(file, std::ios::binary);
  std::optional<util::NewFile> target;
  attempt([&] { target.emplace(*copy); });
  std::string block;
  for (uint64_t sent = 0; sent < expected.bytes; sent += block.size()) {
    block.resize(std::min(block_bytes, expected.bytes - sent));
    source.read(block.data(), std::ssize(block));
    world.broadcast(at::from_blob(block.data(), {std::ssize(block)}, at::kByte), sender, "checkpoint copy");
    attempt([&] { target->write(block); });
  }
  attempt([&] {
    target->publish();
    verify_file(StoredFile(*copy, stored.second));
  });
  run_and_gather(world, "checkpoint copy", [&] {
    if (failure) std::rethrow_exception(failure);
    return "";
  });
}

// A host may well lack the step or the tag that is asked for.
std::optional<fs::path> find_on_this_host(const fs::path& folder, const LoadOptions& options) {
  try {
    return RunFolder(folder).find(options.step, options.tag);
  } catch (const InputError&) {
    if (!options.step && options.tag.empty()) throw;
    return std::nullopt;
  }
}

}  // namespace

void begin_on_hosts(const ProcessGroup& world, const Publisher& publisher, const std::string& name,
                    const Manifest& manifest, bool needs, Draft& draft) {
  // The number tells this save's mark from one that a crash has left.
  const std::string number = tensor::broadcast_text(world, std::to_string(std::random_device()()), "checkpoint mark");
  const std::string mark = "host-" + number + "-here" + std::string(note_suffix);
  for (;; ++draft.hosts) {
    bool lacks = false;
    run_and_gather(world, "checkpoint hosts", [&] {
      draft.folder = publisher.draft_for(name);
      lacks = needs && !draft.is_own && !fs::exists(draft.folder / mark);
      return "";
    });
    const int maker = first_rank_where(world, lacks, "checkpoint hosts");
    if (maker == world.size()) return;
    run_and_gather(world, "checkpoint folder", [&] {
      if (world.rank() != maker) return "";
      publisher.begin(name, manifest);
      draft.is_own = true;
      util::NewFile(draft.folder / mark).publish();
      return "";
    });
  }
}

void copy_between_hosts(const ProcessGroup& world, const std::vector<StoredFile>& files, const Draft& draft) {
  for (const StoredFile& stored : files) {
    const fs::path copy = draft.folder / stored.first.filename();
    std::error_code absent;
    const bool lacks = draft.is_own && !fs::exists(copy, absent);
    if (first_rank_where(world, lacks, "checkpoint copy") == world.size()) continue;
    const int sender = first_rank_where(world, fs::exists(stored.first, absent), "checkpoint copy");
    if (sender == world.size())
      throw InputError(copy.filename().string() + ": no host has this file of the checkpoint");
    send_file(world, stored, sender, lacks ? std::optional(copy) : std::nullopt);
  }
}

void spread_checkpoint(const ProcessGroup& world, const fs::path& folder, const LoadOptions& options) {
  std::optional<fs::path> found;
  // Each rank offers its checkpoint's step, checksum and run.
  std::vector<util::Json> offers;
  for (const std::string& text : run_and_gather(world, "checkpoint offers", [&] {
         found = find_on_this_host(folder, options);
         if (!found || is_of_deepspeed(*found)) return util::Json::array({found ? INT64_MAX : -1, "", ""}).dump();
         const Manifest own = read_manifest(*found);
         return util::Json::array({own.steps, checksum_of_file(*found / manifest_name), own.run}).dump();
       })) {
    offers.push_back(util::Json::parse(text));
  }
  const auto best = std::ranges::max_element(offers, {}, [](const util::Json& one) { return one[0].get<int64_t>(); });
  if ((*best)[1].get<std::string>().empty() || std::ranges::count(offers, *best) == world.size()) return;
  const auto is_of_other_run = [&](const util::Json& one) { return one[0] != -1 && one[2] != (*best)[2]; };
  if (const auto other = std::ranges::find_if(offers, is_of_other_run); other != offers.end()) {
    throw InputError(folder.string() + ": ranks " + std::to_string(best - offers.begin()) + " and " +
                     std::to_string(other - offers.begin()) +
                     " have checkpoints of different runs there; move one of them away");
  }

  const int sender = static_cast<int>(best - offers.begin());
  const auto from_sender = [&](const std::function<std::string()>& work) {
    const auto own = [&] { return world.rank() == sender ? work() : ""; };
    return run_and_gather(world, "checkpoint offers", own)[static_cast<size_t>(sender)];
  };
  const Manifest manifest = parse_manifest(from_sender([&] { return text_of(read_manifest(*found)); }), folder);
  // The sender's folder may have a name that it only has for a time, or be `folder` itself.
  const Publisher publisher(
      folder, {.tag = manifest.tag, .allows_other_runs = true, .becomes_latest = !options.step && options.tag.empty()});
  const std::string name = from_sender([&] { return publisher.name_for(manifest.steps); });
  std::vector<StoredFile> files = files_in(publisher.draft_for(name), manifest);
  from_sender([&] {
    files = files_of(*found, manifest);
    return "";
  });
  util::note("the checkpoint of step " + std::to_string(manifest.steps) + " is copied to the hosts that lack it");
  Draft draft;
  begin_on_hosts(world, publisher, name, manifest, offers[static_cast<size_t>(world.rank())] != *best, draft);
  copy_between_hosts(world, files, draft);
  run_and_gather(world, "checkpoint manifest", [&] { return draft.is_own ? publisher.publish(name, manifest) : ""; });
}

}  // namespace drawbar::checkpoint
