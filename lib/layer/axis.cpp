#include "drawbar/axis.hpp"

#include <ATen/ops/cat.h>
#include <ATen/ops/scalar_tensor.h>
#include <torch/csrc/autograd/custom_function.h>

#include "drawbar/util/checksum.hpp"

namespace drawbar {
namespace {

// A linear map over a group's tensors, and its adjoint. Each is the other's backward, so all derivatives exist.
struct Exchange : torch::CustomClassHolder {
  using Map = std::function<at::Tensor(const at::Tensor&)>;

  Exchange(Map given, Map its_adjoint) : map(std::move(given)), adjoint(std::move(its_adjoint)) {}

  Map map;
  Map adjoint;
};

struct Exchanged : torch::autograd::Function<Exchanged> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& tensor,
                            const c10::intrusive_ptr<Exchange>& exchange) {
    context->saved_data["exchange"] = c10::IValue::make_capsule(exchange);
    // A program may change the result in place, which autograd forbids for a view that a function returns.
    return exchange->map(tensor).variable_data();
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& gradients) {
    const auto exchange = c10::static_intrusive_pointer_cast<Exchange>(context->saved_data["exchange"].toCapsule());
    return {apply(gradients[0], c10::make_intrusive<Exchange>(exchange->adjoint, exchange->map)), at::Tensor()};
  }
};

at::Tensor exchanged(const at::Tensor& tensor, Exchange::Map map, Exchange::Map adjoint) {
  return Exchanged::apply(tensor, c10::make_intrusive<Exchange>(std::move(map), std::move(adjoint)));
}

// Both sides are laid out as [time, batch, heads, width], so that each member's part is a range of rows.
at::Tensor swap_for_heads(const ProcessGroup& group, const at::Tensor& piece) {
  const at::Tensor parts = piece.unflatten(2, {group.size(), -1}).permute({2, 1, 0, 3, 4}).flatten(0, 1);
  const Axis::Sizes rows(static_cast<size_t>(group.size()), piece.size(1));
  return group.all_to_all(parts, rows, "tokens for heads").first.transpose(0, 1);
}

at::Tensor swap_for_tokens(const ProcessGroup& group, const at::Tensor& heads, const Axis::Sizes& lengths) {
  const at::Tensor parts = group.all_to_all(heads.transpose(0, 1), lengths, "heads for tokens").first;
  return parts.unflatten(0, {group.size(), -1}).permute({2, 1, 0, 3, 4}).flatten(2, 3);
}

}  // namespace

Axis::Sizes Axis::lengths_of_pieces(int64_t length) const {
  Sizes lengths(static_cast<size_t>(size()), length / size());
  std::for_each_n(lengths.begin(), length % size(), [](int64_t& one) { ++one; });
  return lengths;
}

Axis::Sizes Axis::gather_numbers(int64_t number) const {
  const at::Tensor all = group_.all_gather(at::scalar_tensor(number, at::kLong), "a number from each rank of the mesh");
  return {all.const_data_ptr<int64_t>(), all.const_data_ptr<int64_t>() + size()};
}

at::Tensor Axis::sum(const at::Tensor& tensor) const {
  const auto map = [group = group_](const at::Tensor& term) {
    at::Tensor total = term.clone(at::MemoryFormat::Contiguous);
    group.all_reduce(total, Reduction::sum, "a sum over the mesh");
    return total;
  };
  return exchanged(tensor, map, map);
}

at::Tensor Axis::gather(const at::Tensor& piece, int64_t dim, const Sizes& lengths) const {
  // The collectives want equal parts, so shorter pieces are padded.
  const auto padded = [longest = std::ranges::max(lengths)](const at::Tensor& rows) {
    if (rows.size(0) == longest) return rows;
    Sizes shape = rows.sizes().vec();
    shape[0] = longest - rows.size(0);
    return at::cat({rows, rows.new_zeros(shape)});
  };
  const auto map = [=, group = group_](const at::Tensor& own) {
    std::vector<at::Tensor> pieces = group.all_gather(padded(own.movedim(dim, 0)), "pieces on the mesh").unbind();
    for (size_t i = 0; i < pieces.size(); ++i) pieces[i] = pieces[i].narrow(0, 0, lengths[i]).movedim(0, dim);
    return at::cat(pieces, dim).contiguous();
  };
  const auto adjoint = [=, group = group_](const at::Tensor& whole) {
    std::vector<at::Tensor> pieces = whole.movedim(dim, 0).split_with_sizes(lengths);
    std::ranges::transform(pieces, pieces.begin(), padded);
    const at::Tensor own = group.reduce_scatter(at::cat(pieces), Reduction::sum, "pieces on the mesh, backward");
    return own.narrow(0, 0, lengths[static_cast<size_t>(group.rank())]).movedim(0, dim);
  };
  return exchanged(piece, map, adjoint);
}

at::Tensor Axis::to_heads(const at::Tensor& piece, const Sizes& lengths) const {
  return exchanged(piece, std::bind_front(swap_for_heads, group_), [lengths, group = group_](const at::Tensor& heads) {
    return swap_for_tokens(group, heads, lengths);
  });
}

at::Tensor Axis::to_tokens(const at::Tensor& heads, const Sizes& lengths) const {
  return exchanged(
      heads, [lengths, group = group_](const at::Tensor& own) { return swap_for_tokens(group, own, lengths); },
      std::bind_front(swap_for_heads, group_));
}

int Axis::first_with_other(const std::vector<at::Tensor>& tensors, bool compares_floats) const {
  std::vector<uint64_t> checksums;
  for (const at::Tensor& tensor : tensors) {
    checksums.push_back(util::checksum_of(std::as_bytes(std::span(tensor.sizes().data(), tensor.sizes().size()))));
    if (tensor.layout() != at::kStrided || (tensor.is_floating_point() && !compares_floats)) continue;
    const at::Tensor values = tensor.detach().cpu().contiguous();
    checksums.push_back(util::checksum_of({static_cast<const std::byte*>(values.const_data_ptr()), values.nbytes()}));
  }
  const Sizes all = gather_numbers(static_cast<int64_t>(util::checksum_of(std::as_bytes(std::span(checksums)))));
  const auto other = std::ranges::find_if(all, [&](int64_t checksum) { return checksum != all[0]; });
  return other == all.end() ? 0 : static_cast<int>(other - all.begin());
}

}  // namespace drawbar
