#include "api/state_bytes.hpp"

#include <c10/util/accumulate.h>

#include "host/optimizer.hpp"
#include "offload/disks.hpp"

namespace drawbar {

StateBytes state_bytes_of(const config::Settings& settings, const std::string& parameter,
                          const std::vector<int64_t>& shape, const drawbar_types& types) {
  if (!settings.optimizer) throw Error("state_bytes: the config names no optimizer");
  const auto named =
      std::ranges::find_if(settings.named_groups, [&](const auto& group) { return group.first.matches({parameter}); });
  const host::Optimizer optimizer(named != settings.named_groups.end() ? named->second : *settings.optimizer);
  const int64_t count = c10::multiply_integers(shape);
  const drawbar_needs needs =
      optimizer.needs({sizeof(drawbar_parameter), parameter.c_str(), shape.data(), std::ssize(shape), count});

  StateBytes bytes;
  for (size_t slot = 0; slot < optimizer.slots().size(); ++slot) {
    const drawbar_slot& declared = optimizer.slots()[slot];
    const bool is_replicated = declared.extent == DRAWBAR_PER_PARAMETER && needs.whole == 0;
    (is_replicated ? bytes.replicated : bytes.sharded) +=
        optimizer.value_count(slot, needs, count) * drawbar_type_bytes(declared.type);
  }
  const bool has_master = host::has_master(needs, types.weight);
  const int64_t master = count * drawbar_type_bytes(has_master ? drawbar_type{DRAWBAR_FP32} : types.weight);
  bytes.saved = bytes.sharded + bytes.replicated + (master * (optimizer.has_evaluation_weights() ? 2 : 1));
  if (has_master && types.weight != DRAWBAR_FP32) bytes.sharded += master;
  bytes.offloadable = count * offload::state_bytes_per_element(optimizer, needs, types.weight);
  // The extra sums exist twice: as this rank's terms, and as their totals over the ranks.
  bytes.replicated += 2 * needs.extra_sums * drawbar_type_bytes(DRAWBAR_FP64);
  if (needs.whole != 0)
    bytes.gathered = count * (drawbar_type_bytes(DRAWBAR_FP32) + drawbar_type_bytes(types.accumulation));
  return bytes;
}

}  // namespace drawbar
