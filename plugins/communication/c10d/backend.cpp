#include "backend.hpp"

#include <ATen/DLConvertor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <numeric>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

namespace drawbar::communication {
namespace {

constexpr const char* host_operator = "drawbar::connect_hosts";

// The operator returns the name under which it has registered a process group.
Backend backend_from(const char* name, torch::jit::Stack arguments, at::DeviceType device) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(arguments);
  return c10d::resolve_process_group(arguments.at(0).toStringRef())->getBackend(device);
}

// The ABI's types are DLPack's, with the bits above the code.
at::ScalarType scalar_type_of(drawbar_type type) {
  return at::toScalarType({static_cast<uint8_t>(type & 0xFFU), static_cast<uint8_t>(8 * drawbar_type_bytes(type)), 1});
}

std::vector<int64_t> in_bytes(std::vector<int64_t> counts, int64_t element_bytes) {
  for (int64_t& count : counts) count *= element_bytes;
  return counts;
}

}  // namespace

bool can_make_backends() { return c10::Dispatcher::singleton().findSchema({host_operator, ""}).has_value(); }

Backend connect_hosts(const std::string& key, int rank, int size, std::optional<double> timeout_s) {
  return backend_from(host_operator, {key, rank, size, timeout_s}, at::kCPU);
}

Backend connect_gpus(const std::vector<int>& members, int rank, at::Device gpu, std::optional<double> timeout_s) {
  const std::vector<int64_t> ranks(members.begin(), members.end());
  return backend_from("drawbar::connect_gpus", {ranks, rank, int64_t{gpu.index()}, timeout_s}, at::kCUDA);
}

Work start_on(c10d::Backend& backend, const Request& request, at::Device device) {
  const int32_t kind = request.signature.kind;
  if (request.bytes == 0 && kind != DRAWBAR_ALL_TO_ALL) return {};
  // A collective that only copies needs no arithmetic, so any dtype can be sent as bytes.
  const bool reduces = kind == DRAWBAR_ALL_REDUCE || kind == DRAWBAR_REDUCE_SCATTER;
  const auto tensor_at = [&](const std::byte* data, int64_t bytes) {
    const at::TensorOptions options =
        at::device(device).dtype(reduces ? scalar_type_of(request.signature.type) : at::kByte);
    if (bytes == 0) return at::empty({0}, options);
    return at::from_blob(const_cast<std::byte*>(data), {reduces ? bytes / request.element_bytes : bytes}, options);
  };
  const c10d::ReduceOp operation = std::array{c10d::ReduceOp::SUM, c10d::ReduceOp::MAX, c10d::ReduceOp::MIN}.at(
      static_cast<size_t>(request.signature.reduction));
  const int64_t all_parts = request.bytes * backend.getSize();

  if (kind == DRAWBAR_ALL_TO_ALL) {
    std::vector<int64_t> sent = in_bytes(request.send_counts, request.element_bytes);
    std::vector<int64_t> received = in_bytes(request.receive_counts, request.element_bytes);
    at::Tensor input = tensor_at(request.send, std::reduce(sent.begin(), sent.end()));
    at::Tensor output = tensor_at(request.receive, std::reduce(received.begin(), received.end()));
    return backend.alltoall_base(output, input, received, sent);
  }
  std::vector output{tensor_at(request.receive, kind == DRAWBAR_ALL_GATHER ? all_parts : request.bytes)};
  if (kind == DRAWBAR_BROADCAST) return backend.broadcast(output, {.rootRank = request.signature.root});
  if (kind == DRAWBAR_ALL_REDUCE) {
    c10d::AllreduceOptions options;
    options.reduceOp = operation;
    return backend.allreduce(output, options);
  }
  at::Tensor input = tensor_at(request.send, kind == DRAWBAR_ALL_GATHER ? request.bytes : all_parts);
  if (kind == DRAWBAR_ALL_GATHER) return backend._allgather_base(output[0], input);
  return backend._reduce_scatter_base(output[0], input, {.reduceOp = operation});
}

}  // namespace drawbar::communication
