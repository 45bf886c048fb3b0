// Gives lazy tensors (core/tensor/lazy.hpp) their values for the operations that need them.
//
// A *loan* is the time in which a storage has its values. It lasts until an operation needs other storages, so that a
// run of operations on one tensor gathers it once, and a loop over all tensors holds only one. A loan whose memory the
// program may address directly is *pinned*, and lasts until the engine's next call.
#pragma once

#include <unistd.h>

#include <map>
#include <optional>

#include "tensor/lazy.hpp"

namespace drawbar::tensor {

class Lender {
 public:
  Lender() = default;
  Lender(Lender&&) = delete;
  virtual ~Lender() = default;

  // Fills the storages with these indices.
  void lend(const std::vector<size_t>& indices, bool pins);
  void end_loans();

  // A lender may do these without the values. If it declines, the operation runs on a loan.
  virtual std::optional<double> norm_of(size_t /*index*/) { return std::nullopt; }
  virtual bool scale(size_t /*index*/, double /*factor*/) { return false; }
  virtual bool zero(size_t /*index*/) { return false; }

 protected:
  // Ends that loan, if there is one. Returns false if it is pinned, and so goes on.
  bool end_unpinned_loan(size_t loan);

 private:
  // One loan may fill several storages. `end` takes what the program has written.
  virtual size_t loan_for(size_t index) const { return index; }
  virtual void begin(size_t loan, size_t index) = 0;
  virtual void end(size_t loan) = 0;

  std::map<size_t, bool> loans_;  // each with whether it is pinned
  std::vector<size_t> unpinned_;
  pid_t process_ = getpid();
};

// True if the tensor is a view of all elements of its lazy storage, each once.
bool covers_storage(const at::Tensor& tensor);

}  // namespace drawbar::tensor
