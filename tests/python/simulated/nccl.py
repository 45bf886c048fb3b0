"""A backend "nccl" for the simulated GPU, which enforces the rules of torch 2.16's and records what it is asked.

A collective runs at once through Gloo, so ranks that launch theirs in different orders fail. Its output holds NaNs
until it is waited for.
"""

import os
from dataclasses import dataclass
from datetime import timedelta

import simulated_backend as native
import torch
import torch.distributed as dist

c10d = torch._C._distributed_c10d
communicators = []  # all that this process has made
collectives = []


@dataclass
class Collective:
    kind: str
    bytes: int  # of the whole, over all ranks
    communicator: "Communicator"
    started: int  # these two are counts of the model's operations
    finished: int | None = None


class Communicator:
    def __init__(self, store, rank, size, options):
        self.store, self.rank, self.size, self.options = store, rank, size, options
        self.device = self.ending = self.gloo = None
        communicators.append(self)

    def bind(self, device):
        """The first call connects. Without a device, it takes the one with the rank's number."""
        rank = (self.options.global_ranks_in_group or range(self.size))[self.rank]
        device = device or self.device or torch.device("cuda", rank % torch.cuda.device_count())
        if self.device is None:
            self.device = device
            options = c10d.ProcessGroupGloo._Options()
            options._timeout = min(self.options._timeout, timedelta(seconds=60))
            options._devices = [
                c10d.ProcessGroupGloo.create_device(interface=os.environ.get("NCCL_SOCKET_IFNAME", "lo"))
            ]
            self.gloo = c10d.ProcessGroupGloo(self.store, self.rank, self.size, options)
            if len(set(self._from_all(device.index))) < self.size:
                raise RuntimeError(f"Duplicate GPU detected: several ranks are on {device}")
        if device != self.device:
            raise RuntimeError(f"ProcessGroupNCCL is bound to device {self.device}, but was given {device}")

    def end(self, how):
        self.ending = self.ending or how

    def start(self, kind, outputs, inputs, *details):
        if self.ending:
            raise RuntimeError("ProcessGroupNCCL has been finalized")
        self._check([*outputs, *inputs])
        size = max(sum(tensor.nbytes for tensor in side) for side in (outputs, inputs))
        if len(set(self._from_all(sum(kind.encode()) + (0 if kind == "all_to_all" else size << 12)))) > 1:
            raise RuntimeError(f"the ranks have launched different collectives; this one is in {kind}")
        collectives.append(record := Collective(kind, size, self, native.layer_operations()))
        values = native.on_host(inputs[0]).flatten().clone() if inputs else None
        result = getattr(self, f"_{kind}")(values, *details)
        for tensor in outputs:
            native.on_host(tensor).flatten().view(torch.uint8).fill_(255)

        def finish():
            record.finished = native.layer_operations()
            for tensor, part in zip(
                outputs, result.split([one.numel() for one in outputs]) if outputs else (), strict=True
            ):
                native.on_host(tensor).flatten().copy_(part)

        return finish

    @property
    def is_ours(self):
        return self.options.group_name.startswith("drawbar/")

    def _check(self, tensors):
        for tensor in tensors:
            if not tensor.is_cuda or not tensor.is_contiguous():
                raise RuntimeError("ProcessGroupNCCL requires contiguous CUDA tensors")
            self.bind(tensor.device)
        running = {one.communicator for one in collectives[-64:] if one.finished is None}
        if self.is_ours and any(other.is_ours and other.device for other in running - {self}):
            raise RuntimeError("two communicators run at once, which can deadlock")

    def _from_all(self, number):
        return self._all_gather(torch.tensor([number])).tolist()

    def _barrier(self, _):
        """The comparison of the collectives has been one."""

    def _all_gather(self, values):
        parts = [torch.empty_like(values.view(torch.uint8)) for _ in range(self.size)]
        self.gloo.allgather([parts], [values.view(torch.uint8)]).wait()
        return torch.cat(parts).view(values.dtype)

    def _broadcast(self, values, root):
        return self._all_gather(values).view(self.size, -1)[root]

    def _all_reduce(self, values, operation):
        options = c10d.AllreduceOptions()
        options.reduceOp = operation
        self.gloo.allreduce([values], options).wait()
        return values

    def _reduce_scatter(self, values, operation):
        return self._all_reduce(values, operation).view(self.size, -1)[self.rank]

    def _all_to_all(self, values, received, sent):
        result = values.new_empty(sum(received) if received else len(values))
        self.gloo.alltoall_base(result, values, received, sent).wait()
        return result


class RecordedGloo(Communicator):
    """Takes the place of a Gloo backend, to record what goes through host memory too."""

    is_ours = True

    def __init__(self, gloo):
        super().__init__(None, gloo.rank(), gloo.size(), None)
        self.gloo = gloo

    def bind(self, device):
        pass

    def _check(self, tensors):
        assert not any(tensor.is_cuda for tensor in tensors)


def recorded(gloo):
    return native.Forwarding(gloo.rank(), gloo.size(), RecordedGloo(gloo))


class ProcessGroupNCCL:
    class Options:
        _timeout = timedelta(minutes=10)
        global_ranks_in_group = ()
        group_name = ""

    def __new__(cls, store, rank, size, options, device_id=None):
        communicator = Communicator(store, rank, size, options)
        if device_id is not None:
            communicator.bind(device_id)
        return native.Forwarding(rank, size, communicator)


def _backend_for_torch(given, _):
    options = ProcessGroupNCCL.Options()
    options._timeout, options.global_ranks_in_group = given.timeout, given.global_ranks_in_group
    group = given.process_group
    if group.bound_device_id is None:
        group.bound_device_id = torch.device(
            "cuda", int(os.environ.get("LOCAL_RANK", given.group_rank)) % torch.cuda.device_count()
        )
    return ProcessGroupNCCL(given.store, given.group_rank, given.group_size, options, group.bound_device_id)


def install():
    dist.distributed_c10d.default_pg_nccl_timeout = ProcessGroupNCCL.Options._timeout
    c10d.ProcessGroupNCCL = c10d.ProcessGroupNCCL2 = ProcessGroupNCCL
    dist.Backend.register_backend(
        "nccl",
        _backend_for_torch,
        extended_api=True,
        devices=["cuda"],
        _backend_type=c10d.ProcessGroup.BackendType.NCCL,
    )
