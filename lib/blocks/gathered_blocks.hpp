// An optimizer may need some blocks of a parameter in one piece: all of a matrix for Muon, or 256 elements for 8-bit
// Adam. The sharding plugin cuts where it likes, so each block that it has cut is gathered on one rank, its owner.
#pragma once

#include "engine/block_batch.hpp"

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

  // All replicas call, with the `needs` of the parameters that they hold. Returns the batches, and takes the parts that
  // lie in them out of `slices`.
  static std::vector<GatheredBlocks> plan(const std::map<size_t, drawbar_needs>& needs, const Parameters& parameters,
                                          const ProcessGroup& replicas, std::vector<MasterSlice>& slices,
                                          Mode mode = Mode::few_at_once);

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

  void exchange(const ByRank& outgoing, const ByRank& incoming, at::ScalarType type, const std::string& tag) const;
  ByRank no_parts() const { return ByRank(static_cast<size_t>(replicas_.size())); }

  at::Device device_;
  drawbar_type gradient_type_;
  ProcessGroup replicas_;
  std::vector<Range> own_;
  std::vector<OwnedPart> owned_parts_;  // both lists have the same order on all ranks
  std::vector<HeldPart> held_parts_;
};

// This is the function for StepSettings::plan_blocks.
std::vector<std::unique_ptr<engine::BlockBatch>> plan_batches(const std::map<size_t, drawbar_needs>& needs,
                                                              const Parameters& parameters,
                                                              const ProcessGroup& replicas,
                                                              std::vector<MasterSlice>& slices);

}  // namespace drawbar::blocks
