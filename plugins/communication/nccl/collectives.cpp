// Data that is only copied is sent as bytes, so its type need not be one of NCCL's.
#include "collectives.hpp"

#include <numeric>

namespace drawbar::communication {
namespace {

ncclDataType_t nccl_type(drawbar_type type) {
  switch (type) {
    case DRAWBAR_FP16: return ncclFloat16;
    case DRAWBAR_BF16: return ncclBfloat16;
    case DRAWBAR_FP32: return ncclFloat32;
    case DRAWBAR_FP64: return ncclFloat64;
    case DRAWBAR_INT32: return ncclInt32;
    case DRAWBAR_INT64: return ncclInt64;
    default: return ncclUint8;
  }
}

ncclRedOp_t nccl_reduction(int32_t reduction) {
  if (reduction == DRAWBAR_SUM) return ncclSum;
  return reduction == DRAWBAR_MAX ? ncclMax : ncclMin;
}

void all_to_all(const GroupContext& context, const Request& request, const std::byte* send, std::byte* receive) {
  const auto start_of = [&](const std::vector<int64_t>& counts, int member) {
    return std::reduce(counts.begin(), counts.begin() + member) * request.element_bytes;
  };
  const auto bytes_of = [&](const std::vector<int64_t>& counts, int member) {
    return static_cast<size_t>(counts[static_cast<size_t>(member)] * request.element_bytes);
  };
  const std::vector<int64_t>& out = request.send_counts;
  const std::vector<int64_t>& in = request.receive_counts;
  context.stream.copy(receive + start_of(in, context.rank), send + start_of(out, context.rank),
                      bytes_of(in, context.rank));

  // ncclGroupEnd does not repeat a call's own error, and must be reached in any case.
  std::vector<ncclResult_t> results{ncclGroupStart()};
  ncclComm_t handle = context.communicator.get();
  for (int peer = 0; peer < context.size(); ++peer) {
    if (peer == context.rank) continue;
    if (const size_t bytes = bytes_of(out, peer); bytes > 0)
      results.push_back(ncclSend(send + start_of(out, peer), bytes, ncclUint8, peer, handle, context.stream.get()));
    if (const size_t bytes = bytes_of(in, peer); bytes > 0)
      results.push_back(ncclRecv(receive + start_of(in, peer), bytes, ncclUint8, peer, handle, context.stream.get()));
  }
  results.push_back(ncclGroupEnd());
  std::ranges::for_each(results, check_nccl);
}

}  // namespace

void launch_collective(const GroupContext& context, const Request& request, const std::byte* send, std::byte* receive) {
  const Signature& signature = request.signature;
  if (signature.kind == DRAWBAR_ALL_TO_ALL) return all_to_all(context, request, send, receive);
  if (signature.count == 0) return;

  const auto count = static_cast<size_t>(signature.count);
  const auto bytes = static_cast<size_t>(request.bytes);
  const ncclDataType_t type = nccl_type(signature.type);
  const ncclRedOp_t reduction = nccl_reduction(signature.reduction);
  ncclComm_t handle = context.communicator.get();
  cudaStream_t stream = context.stream.get();
  switch (signature.kind) {
    case DRAWBAR_BROADCAST:
      return check_nccl(ncclBroadcast(send, receive, bytes, ncclUint8, signature.root, handle, stream));
    case DRAWBAR_ALL_REDUCE: return check_nccl(ncclAllReduce(send, receive, count, type, reduction, handle, stream));
    case DRAWBAR_REDUCE_SCATTER:
      return check_nccl(ncclReduceScatter(send, receive, count, type, reduction, handle, stream));
    default: return check_nccl(ncclAllGather(send, receive, bytes, ncclUint8, handle, stream));
  }
}

}  // namespace drawbar::communication
