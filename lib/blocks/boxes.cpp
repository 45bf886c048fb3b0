#include "blocks/boxes.hpp"

#include <ATen/ops/empty_like.h>

#include "drawbar/error.hpp"
#include "drawbar/util/json.hpp"
#include "tensor/messages.hpp"

namespace drawbar::blocks {
namespace {

using Sizes = std::vector<int64_t>;

// Returns each part as a view of `whole` and as a view of `parts`.
std::vector<std::pair<at::Tensor, at::Tensor>> views_of(const Boxes& boxes, const at::Tensor& whole,
                                                        const at::Tensor& parts) {
  std::vector<std::pair<at::Tensor, at::Tensor>> views;
  for (const auto& [start, box] : boxes.by_start) {
    at::Tensor placed = whole.view(boxes.whole_shape);
    for (size_t d = 0; d < box.shape.size(); ++d)
      placed = placed.narrow(static_cast<int64_t>(d), box.offsets[d], box.shape[d]);
    views.emplace_back(placed, parts.narrow(0, start, placed.numel()).view(box.shape));
  }
  return views;
}

}  // namespace

at::Tensor Boxes::assemble(const at::Tensor& parts) const {
  at::Tensor whole = at::empty_like(parts);
  for (const auto& [placed, apart] : views_of(*this, whole, parts)) placed.copy_(apart);
  return whole;
}

at::Tensor Boxes::take_apart(const at::Tensor& whole) const {
  at::Tensor parts = at::empty_like(whole);
  for (const auto& [placed, apart] : views_of(*this, whole, parts)) apart.copy_(placed);
  return parts;
}

std::map<size_t, Boxes> gather_boxes(const engine::Parameters& parameters, const ProcessGroup& world,
                                     const std::function<bool(size_t index)>& is_wanted) {
  std::map<size_t, Boxes> all;
  util::Json own = util::Json::array();
  for (size_t index = 0; index < parameters.size(); ++index) {
    if (!parameters[index].is_updated_whole || !is_wanted(index)) continue;
    const engine::LocalTensor& local = parameters[index].local();
    all[index].whole_shape = local.whole_shape;
    own.push_back({local.id, local.start, local.offsets, local.initial_shape});
  }
  for (const std::string& text : tensor::gather_texts(world, own.dump(), "parts for the optimizer")) {
    const util::Json theirs = util::Json::parse(text);
    if (!std::ranges::equal(own, theirs, [](const util::Json& a, const util::Json& b) { return a[0] == b[0]; })) {
      throw InputError(
          "the optimizer needs whole tensors, but not every rank holds an equal part of each one that is cut; cut them "
          "evenly, or put them in a group with another optimizer");
    }
    for (size_t i = 0; auto& [index, boxes] : all) {
      const util::Json& part = theirs[i++];
      boxes.by_start[part[1].get<int64_t>()] = {part[2].get<Sizes>(), part[3].get<Sizes>()};
    }
  }
  return all;
}

}  // namespace drawbar::blocks
