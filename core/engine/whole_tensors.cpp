#include "engine/whole_tensors.hpp"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

namespace drawbar::engine {
namespace {

// The largest first, each to the rank with the least so far.
std::map<size_t, int> assign_owners(std::vector<size_t> wanted, const Parameters& parameters, int ranks) {
  std::ranges::stable_sort(wanted, std::greater(), [&](size_t index) { return parameters[index].count(); });
  std::vector<int64_t> load(static_cast<size_t>(ranks));
  std::map<size_t, int> owners;
  for (const size_t index : wanted) {
    const auto idlest = std::ranges::min_element(load);
    *idlest += parameters[index].count();
    owners[index] = static_cast<int>(idlest - load.begin());
  }
  return owners;
}

}  // namespace

WholeTensors::WholeTensors(const std::vector<size_t>& wanted, const Parameters& parameters, ProcessGroup replicas,
                           const at::TensorOptions& weight_options, at::ScalarType gradient_type,
                           std::vector<Slice>& slices)
    : replicas_(std::move(replicas)) {
  const std::map<size_t, int> owners = assign_owners(wanted, parameters, replicas_.size());
  const std::vector<SliceAddress> addresses = gather_addresses(slices, wanted, replicas_);
  const std::vector<std::vector<at::Tensor>> none(static_cast<size_t>(replicas_.size()));
  weights_ = {weight_options, none, none};
  Exchange first_weights = weights_;
  gradients_ = {weights_.options.dtype(gradient_type), none, none};

  for (const Slice& slice : slices) {
    if (!owners.contains(slice.parameter)) continue;
    const auto owner = static_cast<size_t>(owners.at(slice.parameter));
    weights_.incoming[owner].push_back(slice.weight);
    if (!slice.is_primary) continue;
    gradients_.outgoing[owner].push_back(slice.gradient);
    first_weights.outgoing[owner].push_back(slice.weight);
  }
  std::erase_if(slices, [&](const Slice& slice) { return owners.contains(slice.parameter); });

  std::map<size_t, Slice> wholes;
  for (const auto& [index, owner] : owners) {
    if (owner != replicas_.rank()) continue;
    const int64_t count = parameters[index].count();
    wholes[index] =
        slices.emplace_back(index, 0, true, at::empty({count}, weight_options), at::empty({count}, gradients_.options));
  }
  for (const SliceAddress& address : addresses) {
    if (!wholes.contains(address.parameter)) continue;
    const Slice& whole = wholes.at(address.parameter);
    const auto holder = static_cast<size_t>(address.rank);
    weights_.outgoing[holder].push_back(whole.weight.narrow(0, address.offset, address.count));
    if (!address.is_primary) continue;
    gradients_.incoming[holder].push_back(whole.gradient.narrow(0, address.offset, address.count));
    first_weights.incoming[holder].push_back(weights_.outgoing[holder].back());
  }
  run(first_weights, "first whole weights");
}

void WholeTensors::run(const Exchange& exchange, const std::string& tag) const {
  std::vector<at::Tensor> packed(exchange.outgoing.size());
  std::ranges::transform(exchange.outgoing, packed.begin(), [&](const std::vector<at::Tensor>& pieces) {
    return pieces.empty() ? at::empty({0}, exchange.options) : at::cat(pieces).to(exchange.options);
  });
  const std::vector<at::Tensor> received = replicas_.all_to_all(packed, tag);
  for (size_t rank = 0; rank < received.size(); ++rank) {
    for (int64_t first = 0; const at::Tensor& piece : exchange.incoming[rank]) {
      piece.copy_(received[rank].narrow(0, first, piece.numel()));
      first += piece.numel();
    }
  }
}

}  // namespace drawbar::engine
