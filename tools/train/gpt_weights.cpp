// Where a Gpt's first weights come from.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>

#include <boost/crc.hpp>
#include <map>
#include <sstream>

#include "checkpoint/safetensors.hpp"
#include "process/log.hpp"
#include "train/gpt.hpp"

namespace drawbar::train {
namespace {

using process::quote;

// From the model's names to the file's.
std::map<std::string, std::string> match_names(const checkpoint::SafetensorsFile& file, const NamedTensors& model) {
  const auto refuse = [&](const std::string& why) {
    return InputError(file.path().string() + ": " + why + "; use the config.json that belongs to these weights");
  };
  constexpr std::string_view prefix = "transformer.";
  std::map<std::string, std::string> names;
  for (const auto& [name, entry] : file.entries()) {
    // Older files hold each block's causal mask, and some a copy of the tied output weights.
    if (name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") || name == "lm_head.weight") continue;
    names[name.substr(name.starts_with(prefix) ? prefix.size() : 0)] = name;
  }
  std::map<std::string, std::string> unused = names;
  for (const auto& [name, tensor] : model.parameters) {
    if (unused.erase(name) == 0) throw refuse("it has no tensor " + quote(name));
    const checkpoint::SafetensorsFile::Entry& entry = file.entries().at(names[name]);
    if (tensor.sizes() == entry.shape && at::isFloatingType(entry.type)) continue;
    std::ostringstream why;
    why << quote(name) << " is " << entry.type << " " << at::IntArrayRef(entry.shape)
        << ", but the model needs floats of shape " << tensor.sizes();
    throw refuse(why.str());
  }
  if (!unused.empty()) throw refuse("the model has no place for its tensor " + quote(unused.begin()->second));
  return names;
}

// One for each tensor, so that its values do not depend on which others a rank holds. LibTorch uses 32 bits of a seed.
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

void Gpt::load(const std::filesystem::path& safetensors) {
  const auto file = std::make_shared<checkpoint::SafetensorsFile>(safetensors);
  const std::map<std::string, std::string> names = match_names(*file, tensors_);
  for (const auto& [name, tensor] : tensors_.parameters)
    tensors_.deferred.emplace_back(tensor, [file, stored = names.at(name)] { return file->read(stored); });
}

}  // namespace drawbar::train
