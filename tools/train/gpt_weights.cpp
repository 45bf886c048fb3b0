// A Gpt's initial weights: random ones, or those of safetensors files.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>

#include <boost/crc.hpp>
#include <map>
#include <sstream>

#include "drawbar/safetensors.hpp"
#include "drawbar/util/log.hpp"
#include "train/gpt.hpp"

namespace drawbar::train {
namespace {

using util::quote;

struct StoredTensor {
  std::shared_ptr<const SafetensorsFile> file;
  std::string name;
};
using StoredTensors = std::map<std::string, StoredTensor>;

[[noreturn]] void refuse(const std::filesystem::path& file, const std::string& why) {
  throw InputError(file.string() + ": " + why + "; use the config.json that belongs to these weights");
}

// Compares in chunks too small for LibTorch to start its threads, since the ranks may not have been forked yet.
bool are_equal(const StoredTensor& a, const StoredTensor& b) {
  constexpr int64_t chunk = 16384;
  const std::vector<int64_t>& shape = a.file->entries().at(a.name).shape;
  if (shape != b.file->entries().at(b.name).shape) return false;
  const int64_t count = c10::multiply_integers(shape);
  for (int64_t first = 0; first < count; first += chunk) {
    const auto read = [&](const StoredTensor& one) {
      return one.file->read(one.name, first, std::min(chunk, count - first)).to(at::kFloat).view(at::kInt);
    };
    if (!read(a).equal(read(b))) return false;
  }
  return true;
}

// Lists the files' tensors under the model's own names.
StoredTensors list_tensors(const std::vector<std::filesystem::path>& files) {
  constexpr std::string_view prefix = "transformer.";
  StoredTensors stored;
  for (const std::filesystem::path& path : files) {
    const auto file = std::make_shared<const SafetensorsFile>(path);
    for (const auto& [name, entry] : file->entries()) {
      // Older files hold each block's causal mask.
      if (name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias")) continue;
      if (!stored.emplace(name.substr(name.starts_with(prefix) ? prefix.size() : 0), StoredTensor{file, name}).second)
        throw InputError(path.string() + ": " + quote(name) + " is stored twice; download or save the model again");
    }
  }
  // The tied table may be there under either name, or both.
  if (auto head = stored.extract("lm_head.weight")) {
    const auto [table, is_new] = stored.emplace("wte.weight", head.mapped());
    if (!is_new && !are_equal(table->second, head.mapped()))
      throw InputError(
          head.mapped().file->path().string() +
          ": \"lm_head.weight\" differs from the embedding, and Drawbar's GPT-2 has the two tied; use another model");
  }
  return stored;
}

void check_fit(const StoredTensor& stored, const at::Tensor& parameter) {
  const SafetensorsFile::Entry& entry = stored.file->entries().at(stored.name);
  if (parameter.sizes() == entry.shape && at::isFloatingType(entry.type)) return;
  std::ostringstream why;
  why << quote(stored.name) << " is " << entry.type << " " << at::IntArrayRef(entry.shape)
      << ", but the model needs floats of shape " << parameter.sizes();
  refuse(stored.file->path(), why.str());
}

// Each tensor has its own generator, so that its values do not depend on which others a rank holds. LibTorch uses 32
// bits of a seed.
at::Generator generator_for(const std::string& name, uint64_t seed) {
  const std::string key = std::to_string(seed) + " " + name;
  boost::crc_32_type hash;
  hash.process_bytes(key.data(), key.size());
  return at::detail::createCPUGenerator(hash.checksum());
}

}  // namespace

void Gpt::randomize(uint64_t seed) {
  for (const auto& [name, tensor] : tensors_.parameters) {
    tensors_.deferred.emplace_back(tensor, [name = name, sizes = tensor.sizes().vec(), seed] {
      constexpr double deviation = 0.02;
      const at::Tensor values = at::empty(sizes);
      return sizes.size() > 1 ? values.normal_(0, deviation, generator_for(name, seed))
                              : values.fill_(name.ends_with(".bias") ? 0 : 1);
    });
  }
}

void Gpt::load(const std::vector<std::filesystem::path>& files) {
  StoredTensors unused = list_tensors(files);
  for (const auto& [name, tensor] : tensors_.parameters) {
    const auto found = unused.extract(name);
    if (!found) refuse(files.size() == 1 ? files[0] : files[0].parent_path(), "it has no tensor " + quote(name));
    check_fit(found.mapped(), tensor);
    tensors_.deferred.emplace_back(tensor, [stored = found.mapped()] { return stored.file->read(stored.name); });
  }
  if (unused.empty()) return;
  const StoredTensor& spare = unused.begin()->second;
  refuse(spare.file->path(), "the model has no place for its tensor " + quote(spare.name));
}

void Gpt::fill_in() {
  for (const DeferredTensor& deferred : std::exchange(tensors_.deferred, {})) {
    if (const auto make = deferred.make()) deferred.tensor().set_data(make().to(at::kFloat));
  }
}

}  // namespace drawbar::train
