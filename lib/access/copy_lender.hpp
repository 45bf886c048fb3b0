// A lender whose loans are whole copies of something that it keeps in shards.
#pragma once

#include "access/lender.hpp"

namespace drawbar::access {

class CopyLender : public tensor::Lender, public std::enable_shared_from_this<CopyLender> {
 protected:
  // Returns a new lazy tensor, which this lender knows by `index`.
  at::Tensor make_lazy(size_t index, at::IntArrayRef shape, at::ScalarType type, at::Device device,
                       const char* absence);

 private:
  // `read` gives the whole values in fp32. `write` gets them back if the program has changed them.
  virtual const at::Tensor& lazy_tensor(size_t index) const = 0;
  virtual at::Tensor read(size_t index) = 0;
  virtual void write(size_t index, const at::Tensor& values, uint64_t checksum) = 0;

  void begin(size_t loan, size_t index) final;
  void end(size_t loan) final;

  struct Copy {
    at::Tensor exact;
    uint64_t checksum;
  };
  std::map<size_t, Copy> copies_;
};

}  // namespace drawbar::access
