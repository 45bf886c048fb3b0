#include "access/lender.hpp"

#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>

#include "drawbar/error.hpp"

namespace drawbar::tensor {

void Lender::lend(const std::vector<size_t>& indices, bool pins) {
  if (getpid() != process_)
    throw Error("a forked process, such as a data worker, cannot gather a sharded tensor; give it a clone");
  // What is gathered may be used after the program's inference mode has ended.
  const c10::InferenceMode off(false);
  const at::NoGradGuard no_gradients;
  std::map<size_t, size_t> wanted;
  for (const size_t index : indices) wanted.emplace(loan_for(index), index);
  for (const size_t loan : std::exchange(unpinned_, {})) {
    if (!wanted.contains(loan)) end_unpinned_loan(loan);
  }
  for (const auto& [loan, index] : wanted) {
    if (!loans_.contains(loan)) begin(loan, index);
    bool& is_pinned = loans_[loan];
    is_pinned = is_pinned || pins;
    if (!is_pinned) unpinned_.push_back(loan);
  }
}

bool Lender::end_unpinned_loan(size_t loan) {
  const auto found = loans_.find(loan);
  if (found == loans_.end()) return true;
  if (found->second) return false;
  loans_.erase(found);
  const c10::InferenceMode off(false);
  const at::NoGradGuard no_gradients;
  end(loan);
  return true;
}

void Lender::end_loans() {
  unpinned_.clear();
  while (!loans_.empty()) {
    loans_.begin()->second = false;
    end_unpinned_loan(loans_.begin()->first);
  }
}

bool covers_storage(const at::Tensor& tensor) {
  return tensor.nbytes() == tensor.storage().nbytes() && tensor.is_non_overlapping_and_dense();
}

}  // namespace drawbar::tensor
