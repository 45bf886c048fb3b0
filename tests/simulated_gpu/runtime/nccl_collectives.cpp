// Collectives, and groups of sends and receives. Where NCCL's behaviour would be undefined, a call is refused.
#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>

#include "nccl_arithmetic.hpp"
#include "nccl_kernel.hpp"
#include "runtime.hpp"

namespace simulated_gpu {
namespace {

struct OpenGroup {
  int depth = 0;
  ncclResult_t result = ncclSuccess;
  std::optional<Kernel> kernel{};
  bool frees_memory = false;
};

OpenGroup& open_group() {
  thread_local OpenGroup group;
  return group;
}

std::byte* view(const void* pointer) { return static_cast<std::byte*>(simulated_gpu_host_view(pointer)); }

ncclResult_t check_call(const Communicator& self, ncclDataType_t type, size_t count,
                        std::initializer_list<const void*> buffers) {
  if (bytes_of(type) == 0) return refuse(ncclInvalidArgument, "the simulated NCCL does not have this type");
  if (current_device() != self.device) return refuse(ncclInvalidUsage, "the thread is on another device");
  if (count > 0 && !std::ranges::all_of(buffers, is_on_device))
    return refuse(ncclInvalidArgument, "a buffer is not a valid device pointer");
  return self.check_ready();
}

struct Call {
  Collective collective;
  const void* send;
  void* receive;
  size_t count;  // of one rank's part
  ncclDataType_t type;
  ncclRedOp_t reduction = ncclSum;
  int root = 0;

  size_t bytes() const { return count * bytes_of(type); }
};

// Buffers may overlap only where the smaller is the rank's own part of the larger.
bool overlaps_wrongly(const Call& call, const Communicator& self) {
  const bool has_parts = call.collective == Collective::reduce_scatter || call.collective == Collective::all_gather;
  const bool gathers = call.collective == Collective::all_gather;
  const std::byte* whole = view(gathers ? call.receive : call.send);
  const std::byte* part = view(gathers ? call.send : call.receive);
  return part != whole + (has_parts ? self.rank * call.bytes() : 0) && part + call.bytes() > whole &&
         part < whole + ((has_parts ? self.size : 1) * call.bytes());
}

void plan_copies(const Call& call, const Communicator& self, Kernel& kernel) {
  const bool gathers = call.collective == Collective::all_gather;
  for (size_t peer = 0; peer < self.size; ++peer) {
    if (gathers || std::cmp_equal(self.rank, call.root)) kernel.send(peer, view(call.send), call.bytes());
    if (gathers || std::cmp_equal(peer, call.root))
      kernel.receive(peer, view(call.receive) + (gathers ? peer * call.bytes() : 0), call.bytes());
  }
}

void plan_reduction(const Call& call, const Communicator& self, Kernel& kernel) {
  const size_t bytes = call.bytes();
  const auto summands = std::make_shared<std::vector<std::byte>>(self.size * bytes);
  for (size_t peer = 0; peer < self.size; ++peer) {
    kernel.send(peer, view(call.send) + (call.collective == Collective::reduce_scatter ? peer * bytes : 0), bytes);
    kernel.receive(peer, summands->data() + (peer * bytes), bytes);
  }
  kernel.end_with([=] {
    for (size_t at = bytes; at < summands->size(); at += bytes)
      combine(call.type, call.reduction, summands->data(), summands->data() + at, call.count);
    std::memcpy(view(call.receive), summands->data(), bytes);
  });
}

ncclResult_t run_collective(const Call& call, ncclComm_t handle, cudaStream_t stream) {
  Communicator& self = from_handle(handle);
  const ncclResult_t result = check_call(self, call.type, call.count, {call.send, call.receive});
  if (result != ncclSuccess || call.count == 0) return result;
  if (open_group().depth > 0) return refuse(ncclInternalError, "the simulated NCCL has no collectives in groups");
  if (call.reduction != ncclSum && call.reduction != ncclMax && call.reduction != ncclMin)
    return refuse(ncclInternalError, "the simulated NCCL does not have this reduction");
  if (call.root < 0 || std::cmp_greater_equal(call.root, self.size)) return refuse(ncclInvalidArgument, "invalid root");
  if (overlaps_wrongly(call, self)) return refuse(ncclInvalidArgument, "the buffers overlap, but are not in place");

  Kernel kernel(self, stream);
  const bool reduces = call.collective == Collective::all_reduce || call.collective == Collective::reduce_scatter;
  (reduces ? plan_reduction : plan_copies)(call, self, kernel);
  kernel.connect(call.collective);
  return kernel.launch();
}

ncclResult_t add_transfer(bool is_outgoing, const void* data, size_t count, ncclDataType_t type, int peer,
                          Communicator& self, cudaStream_t stream) {
  if (const ncclResult_t result = check_call(self, type, count, {data}); result != ncclSuccess) return result;
  if (peer < 0 || std::cmp_greater_equal(peer, self.size)) return refuse(ncclInvalidArgument, "invalid peer");
  std::optional<Kernel>& kernel = open_group().kernel;
  if (!kernel) kernel.emplace(self, stream);
  if (!kernel->is_for(self, stream))
    return refuse(ncclInternalError, "the simulated NCCL's groups have one communicator and one stream");
  ((*kernel).*(is_outgoing ? &Kernel::send : &Kernel::receive))(static_cast<size_t>(peer), view(data),
                                                                count * bytes_of(type));
  return ncclSuccess;
}

// Outside a group, the call is a group of its own.
ncclResult_t run_transfer(bool is_outgoing, const void* data, size_t count, ncclDataType_t type, int peer,
                          ncclComm_t handle, cudaStream_t stream) {
  ncclGroupStart();
  const ncclResult_t result = add_transfer(is_outgoing, data, count, type, peer, from_handle(handle), stream);
  if (result != ncclSuccess && result != ncclInvalidArgument) open_group().result = result;
  const ncclResult_t at_the_end = ncclGroupEnd();
  return result != ncclSuccess ? result : at_the_end;
}

}  // namespace

void free_device_memory() {
  ncclGroupStart();
  open_group().frees_memory = true;
  ncclGroupEnd();
}

}  // namespace simulated_gpu

using simulated_gpu::Collective;

ncclResult_t ncclGroupStart() {
  ++simulated_gpu::open_group().depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (simulated_gpu::open_group().depth == 0) return simulated_gpu::refuse(ncclInvalidUsage, "not in a group call");
  if (--simulated_gpu::open_group().depth > 0) return ncclSuccess;
  simulated_gpu::OpenGroup group = std::exchange(simulated_gpu::open_group(), {});
  if (group.frees_memory) cudaDeviceSynchronize();
  if (group.result != ncclSuccess || !group.kernel) return group.result;
  group.kernel->connect_transfers();
  return group.kernel->launch();
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): NCCL's names are in another style
ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t handle,
                      cudaStream_t stream) {
  return simulated_gpu::run_transfer(true, data, count, type, peer, handle, stream);
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t handle, cudaStream_t stream) {
  return simulated_gpu::run_transfer(false, data, count, type, peer, handle, stream);
}

ncclResult_t ncclBroadcast(const void* send, void* receive, size_t count, ncclDataType_t type, int root,
                           ncclComm_t handle, cudaStream_t stream) {
  return simulated_gpu::run_collective({Collective::broadcast, send, receive, count, type, ncclSum, root}, handle,
                                       stream);
}

ncclResult_t ncclAllReduce(const void* send, void* receive, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                           ncclComm_t handle, cudaStream_t stream) {
  return simulated_gpu::run_collective({Collective::all_reduce, send, receive, count, type, reduction}, handle, stream);
}

ncclResult_t ncclReduceScatter(const void* send, void* receive, size_t count, ncclDataType_t type,
                               ncclRedOp_t reduction, ncclComm_t handle, cudaStream_t stream) {
  return simulated_gpu::run_collective({Collective::reduce_scatter, send, receive, count, type, reduction}, handle,
                                       stream);
}

ncclResult_t ncclAllGather(const void* send, void* receive, size_t count, ncclDataType_t type, ncclComm_t handle,
                           cudaStream_t stream) {
  return simulated_gpu::run_collective({Collective::all_gather, send, receive, count, type}, handle, stream);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
