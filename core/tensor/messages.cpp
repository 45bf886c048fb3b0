#include "tensor/messages.hpp"

#include <ATen/ops/from_blob.h>

namespace drawbar::tensor {
namespace {

at::Tensor bytes_of(std::string& text) { return at::from_blob(text.data(), {std::ssize(text)}, at::kByte); }

}  // namespace

int64_t largest_of(const ProcessGroup& group, int64_t number, const std::string& tag) {
  group.all_reduce(at::from_blob(&number, {}, at::kLong), Reduction::max, tag);
  return number;
}

std::string broadcast_text(const ProcessGroup& group, std::string text, const std::string& tag) {
  text.resize(static_cast<size_t>(largest_of(group, group.rank() == 0 ? std::ssize(text) : 0, tag)));
  group.broadcast(bytes_of(text), 0, tag);
  return text;
}

std::vector<std::string> gather_texts(const ProcessGroup& group, std::string text, const std::string& tag) {
  std::vector<std::string> texts;
  for (const at::Tensor& bytes : group.all_to_all(std::vector(static_cast<size_t>(group.size()), bytes_of(text)), tag))
    texts.emplace_back(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes());
  return texts;
}

}  // namespace drawbar::tensor
