#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "drawbar/detail.hpp"

namespace drawbar {

namespace detail {
struct GroupHandle;
}

enum class Reduction : uint8_t { sum, max, min };

// Blocking collectives on tensors. All members must make the same calls in the same order. If they differ in the call,
// its size or its `tag`, they get an error that names both sides. Autograd does not see these calls. A program gets its
// first group from Engine::world.
class ProcessGroup {
 public:
  int rank() const;
  int size() const;

  void barrier(const std::string& tag = "") const;

  // `broadcast` and `all_reduce` work in place.
  void broadcast(const at::Tensor& tensor, int root = 0, const std::string& tag = "") const;
  void all_reduce(const at::Tensor& tensor, Reduction reduction = Reduction::sum, const std::string& tag = "") const;

  // Returns the members' tensors, stacked along a new first dimension.
  at::Tensor all_gather(const at::Tensor& tensor, const std::string& tag = "") const;

  // Reduces, and returns this rank's equal share of the first dimension.
  at::Tensor reduce_scatter(const at::Tensor& tensor, Reduction reduction = Reduction::sum,
                            const std::string& tag = "") const;

  // Sends parts[r] to rank r, and returns what each rank sent here. Parts may differ in their first dimension.
  std::vector<at::Tensor> all_to_all(const std::vector<at::Tensor>& parts, const std::string& tag = "") const;

  // The same exchange for parts that are concatenated in one tensor, with `rows[r]` rows for rank r. The result has
  // that form too.
  std::pair<at::Tensor, std::vector<int64_t>> all_to_all(const at::Tensor& parts, const std::vector<int64_t>& rows,
                                                         const std::string& tag = "") const;

  // The members that give the same color form a new group, in their present order.
  ProcessGroup split(int color) const;

 private:
  friend detail::Access;
  explicit ProcessGroup(detail::GroupHandle communicator);

  std::shared_ptr<const detail::GroupHandle> communicator_;
};

}  // namespace drawbar
