#include "drawbar/process_group.hpp"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>

#include <numeric>

#include "drawbar/error.hpp"
#include "tensor/buffer.hpp"
#include "tensor/communicator.hpp"

namespace drawbar {
namespace {

using tensor::buffer_of;
using tensor::collective;

// `resolve_conj` also gives a lazy tensor memory that a transport can use.
at::Tensor dense(const at::Tensor& tensor) { return tensor.detach().contiguous().resolve_conj(); }

// A collective that only moves data needs no arithmetic, so any dtype can travel as bytes.
drawbar_buffer bytes_of(const at::Tensor& tensor) {
  return {tensor.data_ptr(), static_cast<int64_t>(tensor.nbytes()), DRAWBAR_UINT8, tensor::abi_device(tensor.device())};
}

drawbar_collective reducing(drawbar_collective request, Reduction reduction) {
  constexpr std::array codes{DRAWBAR_SUM, DRAWBAR_MAX, DRAWBAR_MIN};
  request.reduction = codes.at(static_cast<size_t>(reduction));
  return request;
}

template <class Work>
void in_place(const at::Tensor& tensor, const Work& work) {
  const at::Tensor contiguous = dense(tensor);
  work(contiguous);
  if (!tensor.is_contiguous()) tensor.detach().copy_(contiguous);
  tensor.unsafeGetTensorImpl()->bump_version();
}

drawbar_collective exchange(const std::string& tag, drawbar_buffer send, const std::vector<int64_t>& send_counts,
                            drawbar_buffer receive, const std::vector<int64_t>& receive_counts) {
  drawbar_collective request = collective(DRAWBAR_ALL_TO_ALL, tag.c_str(), send, receive);
  request.send_counts = send_counts.data();
  request.receive_counts = receive_counts.data();
  return request;
}

}  // namespace

ProcessGroup::ProcessGroup(detail::GroupHandle communicator)
    : communicator_(std::make_shared<detail::GroupHandle>(std::move(communicator))) {}

int ProcessGroup::rank() const { return communicator_->rank(); }
int ProcessGroup::size() const { return communicator_->size(); }

void ProcessGroup::barrier(const std::string& tag) const {
  communicator_->run(collective(DRAWBAR_BARRIER, tag.c_str()));
}

void ProcessGroup::broadcast(const at::Tensor& tensor, int root, const std::string& tag) const {
  in_place(tensor, [&](const at::Tensor& data) {
    drawbar_collective request = collective(DRAWBAR_BROADCAST, tag.c_str(), {}, bytes_of(data));
    request.root = root;
    communicator_->run(request);
  });
}

void ProcessGroup::all_reduce(const at::Tensor& tensor, Reduction reduction, const std::string& tag) const {
  in_place(tensor, [&](const at::Tensor& data) {
    communicator_->run(reducing(collective(DRAWBAR_ALL_REDUCE, tag.c_str(), {}, buffer_of(data)), reduction));
  });
}

at::Tensor ProcessGroup::all_gather(const at::Tensor& tensor, const std::string& tag) const {
  const at::Tensor own = dense(tensor);
  std::vector<int64_t> shape = own.sizes().vec();
  shape.insert(shape.begin(), size());
  at::Tensor all = at::empty(shape, own.options());
  communicator_->run(collective(DRAWBAR_ALL_GATHER, tag.c_str(), bytes_of(own), bytes_of(all)));
  return all;
}

at::Tensor ProcessGroup::reduce_scatter(const at::Tensor& tensor, Reduction reduction, const std::string& tag) const {
  if (tensor.dim() == 0 || tensor.size(0) % size() != 0) {
    throw Error("reduce_scatter: the first dimension must be a multiple of the " + std::to_string(size()) + " ranks");
  }
  const at::Tensor all = dense(tensor);
  std::vector<int64_t> shape = all.sizes().vec();
  shape[0] /= size();
  at::Tensor own = at::empty(shape, all.options());
  communicator_->run(
      reducing(collective(DRAWBAR_REDUCE_SCATTER, tag.c_str(), buffer_of(all), buffer_of(own)), reduction));
  return own;
}

std::vector<at::Tensor> ProcessGroup::all_to_all(const std::vector<at::Tensor>& parts, const std::string& tag) const {
  std::vector<int64_t> rows(parts.size());
  std::ranges::transform(parts, rows.begin(), [](const at::Tensor& part) { return part.size(0); });
  const auto [received, rows_in] = all_to_all(at::cat(parts), rows, tag);
  return received.split_with_sizes(rows_in);
}

std::pair<at::Tensor, std::vector<int64_t>> ProcessGroup::all_to_all(const at::Tensor& parts,
                                                                     const std::vector<int64_t>& rows,
                                                                     const std::string& tag) const {
  if (std::ssize(rows) != size() || std::ranges::min(rows) < 0 ||
      std::reduce(rows.begin(), rows.end()) != parts.size(0))
    throw Error("all_to_all: give one part for each of the " + std::to_string(size()) + " ranks");
  const at::Tensor sent = dense(parts);
  std::vector<int64_t> rows_out = rows;
  std::vector<int64_t> rows_in(rows.size());
  const std::vector<int64_t> one_each(rows.size(), 1);
  const auto numbers = [&](std::vector<int64_t>& counts) {
    return drawbar_buffer{counts.data(), size(), DRAWBAR_INT64, {DRAWBAR_CPU, 0}};
  };
  communicator_->run(exchange(tag, numbers(rows_out), one_each, numbers(rows_in), one_each));

  std::vector<int64_t> shape = sent.sizes().vec();
  shape[0] = std::reduce(rows_in.begin(), rows_in.end());
  const at::Tensor received = at::empty(shape, sent.options());
  const auto in_bytes = [&](std::vector<int64_t> counts) {
    for (int64_t& count : counts) count *= c10::multiply_integers(sent.sizes().slice(1)) * sent.element_size();
    return counts;
  };
  communicator_->run(exchange(tag, bytes_of(sent), in_bytes(rows_out), bytes_of(received), in_bytes(rows_in)));
  return {received, rows_in};
}

ProcessGroup ProcessGroup::split(int color) const {
  const at::Tensor colors = all_gather(at::scalar_tensor(color, at::kInt), "split");
  std::vector<int32_t> members;
  for (int32_t member = 0; member < size(); ++member) {
    if (colors.const_data_ptr<int32_t>()[member] == color) members.push_back(member);
  }
  return ProcessGroup(communicator_->split(members));
}

}  // namespace drawbar
