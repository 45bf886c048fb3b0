#include "blocks/gathered_blocks.hpp"

#include <ATen/ops/empty.h>

#include <ranges>

#include "tensor/buffer.hpp"

namespace drawbar::blocks {
namespace {

using engine::SliceAddress;

// The key is a parameter and the element at which a block or slice starts.
template <class Value>
using ByStart = std::map<std::pair<size_t, int64_t>, Value>;

// Returns the lengths of the blocks that a slice boundary cuts. A `whole` parameter is gathered even if it is not cut,
// so that only one rank computes its update.
ByStart<int64_t> cut_blocks(const std::vector<SliceAddress>& addresses, const std::map<size_t, drawbar_needs>& needs,
                            const Parameters& parameters) {
  ByStart<int64_t> blocks;
  for (const SliceAddress& address : addresses) {
    const engine::Parameter& parameter = parameters[address.parameter];
    const int64_t count = parameter.is_updated_whole ? parameter.whole_description().count : parameter.count();
    const drawbar_needs& wanted = needs.at(address.parameter);
    for (const int64_t cut : {address.offset, address.offset + address.count}) {
      const int64_t start = cut / wanted.alignment * wanted.alignment;
      if (wanted.whole != 0 || parameter.is_updated_whole) {
        blocks[{address.parameter, 0}] = count;
      } else if (cut != start && cut != count) {
        blocks[{address.parameter, start}] = std::min(wanted.alignment, count - start);
      }
    }
  }
  return blocks;
}

// Returns the parts of the slices that lie in no block. A block that overlaps a slice starts in it, or is the last one
// to start before it.
std::vector<MasterSlice> outside(const ByStart<int64_t>& blocks, const std::vector<MasterSlice>& slices) {
  std::vector<MasterSlice> rest;
  for (const MasterSlice& slice : slices) {
    const int64_t end = slice.offset + slice.count();
    int64_t first = slice.offset;
    auto block = blocks.lower_bound({slice.parameter, first});
    if (block != blocks.begin() && std::prev(block)->first.first == slice.parameter) --block;
    for (; block != blocks.end() && block->first < std::pair(slice.parameter, end); ++block) {
      const int64_t start = block->first.second;
      if (start > first) rest.push_back(slice.part(first, start - first));
      first = std::max(first, start + block->second);
    }
    if (first < end) rest.push_back(slice.part(first, end - first));
  }
  return rest;
}

}  // namespace

std::vector<GatheredBlocks> GatheredBlocks::plan(const Needs& needs, const Parameters& parameters,
                                                 const engine::Catalog& catalog, const ProcessGroup& world,
                                                 std::vector<MasterSlice>& slices, Mode mode) {
  std::vector<GatheredBlocks> all;
  for (const engine::ReplicaGroup& replicas : catalog.replicas()) {
    Needs own;
    for (const size_t index : parameters.held_by(replicas)) {
      if (needs.contains(index) && !parameters[index].is_updated_whole) own.insert(*needs.find(index));
    }
    std::ranges::move(plan_among(replicas.group, own, parameters, slices, mode), std::back_inserter(all));
  }

  // Across ranks, a tensor's parts are taken to lie end to end, and the owner puts them in their places.
  const std::map<size_t, Boxes> boxes =
      gather_boxes(parameters, world, [&](size_t index) { return needs.contains(index); });
  Needs across;
  for (const size_t index : std::views::keys(boxes)) across.insert(*needs.find(index));
  for (MasterSlice& slice : slices)
    slice.offset += boxes.contains(slice.parameter) ? parameters[slice.parameter].local().start : 0;
  for (GatheredBlocks& batch : plan_among(world, across, parameters, slices, mode)) {
    for (const Range& block : batch.own_) batch.boxes_.insert(*boxes.find(block.parameter));
    all.push_back(std::move(batch));
  }
  return all;
}

std::vector<GatheredBlocks> GatheredBlocks::plan_among(const ProcessGroup& replicas, const Needs& needs,
                                                       const Parameters& parameters, std::vector<MasterSlice>& slices,
                                                       Mode mode) {
  if (needs.empty()) return {};
  const auto held = std::views::keys(needs);
  const std::vector<SliceAddress> addresses =
      engine::gather_addresses({slices.begin(), slices.end()}, {held.begin(), held.end()}, replicas);
  std::multimap<size_t, SliceAddress> addresses_of;
  for (const SliceAddress& address : addresses) addresses_of.emplace(address.parameter, address);
  ByStart<const MasterSlice*> own_slices;
  for (const MasterSlice& slice : slices) own_slices[{slice.parameter, slice.offset}] = &slice;

  const ByStart<int64_t> lengths = cut_blocks(addresses, needs, parameters);
  std::vector<Range> blocks;
  for (const auto& [start, length] : lengths) blocks.push_back({start.first, start.second, length, true});
  const auto gradient_type = [&](const Range& block) { return parameters.types_of(block.parameter).accumulation; };
  std::ranges::stable_sort(blocks, {},
                           [&](const Range& block) { return std::pair(gradient_type(block), -block.count); });

  // The largest block of a dtype comes first, and each goes to the rank that owns the fewest elements so far.
  const int64_t few = int64_t{1} << (parameters.device().is_cpu() ? 20 : 24);
  const int64_t most_at_once = mode == Mode::few_at_once ? few : INT64_MAX;
  std::vector<int64_t> loads(mode == Mode::all_on_first_rank ? 1 : static_cast<size_t>(replicas.size()));
  std::vector<int64_t> loads_at_once = loads;
  std::vector<GatheredBlocks> all;
  for (const Range& block : blocks) {
    const auto idlest = static_cast<size_t>(std::ranges::min_element(loads) - loads.begin());
    const bool is_full = loads_at_once[idlest] > 0 && loads_at_once[idlest] + block.count > most_at_once;
    if (all.empty() || is_full || all.back().gradient_type_ != gradient_type(block)) {
      all.push_back({parameters.device(), gradient_type(block), replicas});
      std::ranges::fill(loads_at_once, 0);
    }
    loads[idlest] += block.count;
    loads_at_once[idlest] += block.count;

    GatheredBlocks& last = all.back();
    const auto owner = static_cast<int>(idlest);
    for (auto [entry, end] = addresses_of.equal_range(block.parameter); entry != end; ++entry) {
      const SliceAddress& address = entry->second;
      const int64_t first = std::max(address.offset, block.offset);
      const int64_t count = std::min(address.offset + address.count, block.offset + block.count) - first;
      if (count > 0 && owner == replicas.rank())
        last.owned_parts_.push_back({last.own_.size(), first - block.offset, count, address.rank, address.is_primary});
      if (count > 0 && address.rank == replicas.rank())
        last.held_parts_.push_back({own_slices.at({block.parameter, address.offset})->part(first, count), owner});
    }
    if (owner == replicas.rank()) last.own_.push_back(block);
  }
  slices = outside(lengths, slices);
  return all;
}

std::vector<Block> GatheredBlocks::gather() const {
  const at::TensorOptions options = at::dtype(at::kFloat).device(device_);
  const at::ScalarType gradient_type = tensor::scalar_type(gradient_type_);
  std::vector<Block> blocks;
  blocks.reserve(own_.size());
  for (const Range& block : own_)
    blocks.push_back(
        {block, at::empty({block.count}, options.dtype(gradient_type)), at::empty({block.count}, options)});
  const auto fill = [&](auto of_slice, auto of_block, at::ScalarType type, const std::string& tag) {
    ByRank outgoing = no_parts();
    ByRank incoming = no_parts();
    for (const auto& [slice, owner] : held_parts_) {
      if (slice.is_primary) outgoing[static_cast<size_t>(owner)].push_back(slice.*of_slice);
    }
    for (const OwnedPart& part : owned_parts_) {
      const at::Tensor& whole = blocks[part.block].*of_block;
      if (part.is_primary)
        incoming[static_cast<size_t>(part.holder)].push_back(whole.narrow(0, part.first, part.count));
    }
    exchange(outgoing, incoming, type, tag);
  };
  fill(&MasterSlice::gradient, &Block::gradient, gradient_type, "gradients of blocks");
  fill(&MasterSlice::master, &Block::master, at::kFloat, "weights of blocks");
  for (Block& block : blocks) {
    if (!boxes_.contains(block.parameter)) continue;
    for (at::Tensor* values : {&block.gradient, &block.master}) *values = boxes_.at(block.parameter).assemble(*values);
  }
  return blocks;
}

void GatheredBlocks::scatter(const std::vector<Block>& blocks) const {
  ByRank outgoing = no_parts();
  ByRank incoming = no_parts();
  std::vector<at::Tensor> masters(blocks.size());
  std::ranges::transform(blocks, masters.begin(), [&](const Block& block) {
    return boxes_.contains(block.parameter) ? boxes_.at(block.parameter).take_apart(block.master) : block.master;
  });
  for (const OwnedPart& part : owned_parts_)
    outgoing[static_cast<size_t>(part.holder)].push_back(masters[part.block].narrow(0, part.first, part.count));
  for (const auto& [slice, owner] : held_parts_) incoming[static_cast<size_t>(owner)].push_back(slice.master);
  exchange(outgoing, incoming, at::kFloat, "new weights of blocks");
  for (const HeldPart& part : held_parts_) part.slice.copy_master_to_weight();
}

// A rank's own parts are copied directly, and the others travel packed in one buffer.
void GatheredBlocks::exchange(const ByRank& outgoing, const ByRank& incoming, at::ScalarType type,
                              const std::string& tag) const {
  const auto own = static_cast<size_t>(replicas_.rank());
  for (size_t i = 0; i < outgoing[own].size(); ++i) tensor::copy_values(incoming[own][i], outgoing[own][i]);
  if (replicas_.size() == 1) return;
  const auto for_each_part = [&](const ByRank& parts, const auto& visit) {
    int64_t first = 0;
    for (size_t rank = 0; rank < parts.size(); ++rank) {
      for (const at::Tensor& part : rank == own ? std::span<const at::Tensor>() : parts[rank])
        visit(rank, part, std::exchange(first, first + part.numel()));
    }
    return first;
  };
  std::vector<int64_t> counts(outgoing.size());
  const int64_t total = for_each_part(
      outgoing, [&](size_t rank, const at::Tensor& part, int64_t /*first*/) { counts[rank] += part.numel(); });
  const at::Tensor packed = at::empty({total}, at::dtype(type).device(device_));
  for_each_part(outgoing, [&](size_t /*rank*/, const at::Tensor& part, int64_t first) {
    tensor::copy_values(packed.narrow(0, first, part.numel()), part);
  });
  const at::Tensor received = replicas_.all_to_all(packed, counts, tag).first;
  for_each_part(incoming, [&](size_t /*rank*/, const at::Tensor& part, int64_t first) {
    tensor::copy_values(part, received.narrow(0, first, part.numel()));
  });
}

std::vector<std::unique_ptr<engine::BlockBatch>> plan_batches(const engine::Optimizers& optimizers,
                                                              const Parameters& parameters,
                                                              const engine::Catalog& catalog, const ProcessGroup& world,
                                                              std::vector<MasterSlice>& slices) {
  GatheredBlocks::Needs in_blocks;
  for (size_t index = 0; index < parameters.size(); ++index) {
    const drawbar_needs& needs = optimizers.state_of(index).needs(index);
    const bool needs_parts = parameters[index].is_updated_whole && needs.extra_sums > 0;
    if (needs.whole != 0 || needs.alignment > 1 || needs_parts) in_blocks.emplace(index, needs);
  }
  std::vector<std::unique_ptr<engine::BlockBatch>> batches;
  for (GatheredBlocks& batch :
       GatheredBlocks::plan(in_blocks, parameters, catalog, world, slices, GatheredBlocks::Mode::few_at_once))
    batches.push_back(std::make_unique<GatheredBlocks>(std::move(batch)));
  return batches;
}

}  // namespace drawbar::blocks
