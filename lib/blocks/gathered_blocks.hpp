// An optimizer may need some blocks of a parameter in one piece: all of a matrix for Muon, or 256 elements for 8-bit
// Adam. The sharding plugin cuts where it likes, so each block that it has cut is gathered on one rank, its owner.
// A tensor whose parts are on different ranks, as under tensor parallelism, can be gathered as one such block.
#pragma once

#include "blocks/boxes.hpp"
#include "engine/block_batch.hpp"
#include "engine/optimizers.hpp"

namespace drawbar::blocks {

using engine::Block;
using engine::MasterSlice;
using engine::Parameters;
using engine::Range;

// A batch of blocks that are gathered together. The owner keeps a block's optimizer state, and the slices keep its
// masters. So a whole block exists only while the optimizer works on it.
class GatheredBlocks final : public engine::BlockBatch {
 public:
  enum class Mode : uint8_t { few_at_once, all_at_once, all_on_first_rank };

  using Needs = std::map<size_t, drawbar_needs>;  // by parameter

  // All ranks call. Returns the batches, and takes the parts that lie in them out of `slices`.
  static std::vector<GatheredBlocks> plan(const Needs& needs, const Parameters& parameters,
                                          const engine::Catalog& catalog, const ProcessGroup& world,
                                          std::vector<MasterSlice>& slices, Mode mode);

  const std::vector<Range>& own() const override { return own_; }
  std::vector<Block> gather() const override;
  void scatter(const std::vector<Block>& blocks) const override;

 private:
  // A part of a block that this rank owns, and the rank that has it as a slice.
  struct OwnedPart {
    size_t block;
    int64_t first;  // within the block
    int64_t count;
    int holder;
    bool is_primary;
  };
  struct HeldPart {
    MasterSlice slice;
    int owner;
  };
  using ByRank = std::vector<std::vector<at::Tensor>>;

  GatheredBlocks(at::Device device, drawbar_type gradient_type, ProcessGroup replicas)
      : device_(device), gradient_type_(gradient_type), replicas_(std::move(replicas)) {}

  static std::vector<GatheredBlocks> plan_among(const ProcessGroup& replicas, const Needs& needs,
                                                const Parameters& parameters, std::vector<MasterSlice>& slices,
                                                Mode mode);
  void exchange(const ByRank& outgoing, const ByRank& incoming, at::ScalarType type, const std::string& tag) const;
  ByRank no_parts() const { return ByRank(static_cast<size_t>(replicas_.size())); }

  at::Device device_;
  drawbar_type gradient_type_;
  ProcessGroup replicas_;
  std::vector<Range> own_;
  std::vector<OwnedPart> owned_parts_;  // both lists have the same order on all ranks
  std::vector<HeldPart> held_parts_;
  std::map<size_t, Boxes> boxes_;  // of the parameters whose parts are gathered
};

// This is the function for StepSettings::plan_blocks.
std::vector<std::unique_ptr<engine::BlockBatch>> plan_batches(const engine::Optimizers& optimizers,
                                                              const Parameters& parameters,
                                                              const engine::Catalog& catalog, const ProcessGroup& world,
                                                              std::vector<MasterSlice>& slices);

}  // namespace drawbar::blocks
