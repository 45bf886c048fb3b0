"""A choice of settings, and roughly how long a step takes with it. That only puts the choices in order."""

import functools
from dataclasses import dataclass

from torch import nn

from drawbar import _C
from drawbar._mesh.cuts import parameters_in
from drawbar._mesh.mesh import Mesh, Shape

# Rough rates a second, for a CPU and for a GPU.
_FLOPS = 1e11, 2e14
_MEMORY_BYTES = 2e10, 2e12
_LINK_BYTES = 5e9, 5e10
_NETWORK_BYTES = 1e9, 1e10
_OFFLOAD_BYTES = {"cpu": 1e10, "nvme": 2e9}
# Waiting for the slowest rank in each layer makes a mesh this much slower, beside its bytes.
_WAITING = 0.1


@dataclass(frozen=True)
class Choice:
    stage: int
    offload_optimizer: str  # "none", "cpu" or "nvme"
    offload_param: str
    recomputes: bool
    micro_batch: int
    mesh: Shape
    shard_size: int  # 0 without hybrid sharding

    def __str__(self) -> str:
        offloads = {"optimizer": self.offload_optimizer, "weights": self.offload_param}
        parts = [f"shards within {self.shard_size} ranks"] if self.shard_size else []
        parts += [f"{way} parallelism on {size}" for way, size in self.mesh._asdict().items() if size > 1]
        parts += [
            f"{what} on {'NVMe' if to == 'nvme' else 'the host'}" for what, to in offloads.items() if to != "none"
        ]
        return ", ".join(
            [f"stage {self.stage}", *parts, *["checkpointing"] * self.recomputes, f"micro-batch {self.micro_batch}"]
        )


class StepTime:
    def __init__(
        self, model: nn.Module, global_batch: int, tokens: int, ranks: int, hosts: int, is_on_gpu: bool
    ) -> None:
        self._model, self._batch, self._tokens, self._ranks, self._hosts = model, global_batch, tokens, ranks, hosts
        self._flops, self._memory, self._link, self._network = (
            rates[is_on_gpu] for rates in (_FLOPS, _MEMORY_BYTES, _LINK_BYTES, _NETWORK_BYTES)
        )
        weights = list(model.parameters())
        self._elements = sum(getattr(getattr(p, "quant_state", None), "shape", p.shape).numel() for p in weights)
        self._trained = sum(p.numel() for p in weights if p.requires_grad)
        self._bytes_by_parts = functools.cache(self._count_bytes)

    def __call__(self, choice: Choice) -> float:
        """Returns seconds."""
        passes, tokens = 2 + choice.recomputes, self._batch * self._tokens / self._ranks
        seconds: float = 2 * (passes * self._elements + self._trained) * tokens / self._flops
        if choice.mesh != Shape():
            seconds += _WAITING * seconds + self._of_exchanges(choice.mesh, passes * tokens)
        if choice.offload_optimizer != "none":
            seconds += 24 * self._trained / self._ranks / _OFFLOAD_BYTES[choice.offload_optimizer]
        return seconds + sum(
            self._of_weights(choice, parts, *sizes) for parts, sizes in self._bytes_by_parts(choice.mesh).items()
        )

    def _of_weights(self, choice: Choice, parts: int, weight_bytes: float, gradient_bytes: float) -> float:
        """Takes a rank's bytes of the weights that are cut into that many parts, and of their gradients."""
        micro_batches = self._batch * choice.mesh.ranks_per_sample // self._ranks // choice.micro_batch
        replicas = self._ranks // parts
        seconds = micro_batches * ((2 + choice.recomputes) * weight_bytes + 2 * gradient_bytes) / self._memory
        reduced = gradient_bytes * (1 if choice.stage == 1 else micro_batches)
        gathered = 2 * micro_batches * weight_bytes if choice.stage == 3 else gradient_bytes
        seconds += (1 - 1 / replicas) * (reduced + gathered) / self._link + (
            choice.stage == 3
        ) * gathered / self._memory
        crossing = 2 * gradient_bytes if choice.shard_size else reduced + gathered
        seconds += (
            (1 - 1 / min(self._hosts, replicas)) * crossing * min(parts, self._ranks / self._hosts) / self._network
        )
        if choice.offload_optimizer != "none":
            seconds += 2 * reduced / replicas / _OFFLOAD_BYTES[choice.offload_optimizer]
        if choice.offload_param != "none":
            seconds += gathered / replicas / _OFFLOAD_BYTES[choice.offload_param]
        return seconds

    def _of_exchanges(self, mesh: Shape, tokens: float) -> float:
        """Takes the tokens that a rank computes in all passes. Each layer sends their hidden states a few times."""
        config = self._model.config.get_text_config() if hasattr(self._model, "config") else None  # type: ignore[union-attr,operator]
        size = getattr(config, "num_hidden_layers", 0) * getattr(config, "hidden_size", 0)
        states = tokens * size * max(p.element_size() for p in self._model.parameters())
        to_experts = 2 * min(getattr(config, "num_experts_per_tok", 1), mesh.expert) * (1 - 1 / mesh.expert)
        a_host = self._ranks // self._hosts
        seconds: float = states * to_experts / (self._link if mesh.expert <= a_host else self._network / a_host)
        return seconds + states * (4 * (mesh.tensor - 1) + 4 * (1 - 1 / mesh.sequence)) / self._link

    def _count_bytes(self, mesh: Shape) -> dict[int, list[float]]:
        counts = {p: cut.count for p, cut in parameters_in(Mesh(self._model, mesh, _C.rank()).plan)}
        sizes: dict[int, list[float]] = {}
        for parameter in self._model.parameters():
            own = sizes.setdefault(parts := counts.get(parameter, 1), [0, 0])
            own[0] += parameter.nbytes / parts
            own[1] += parameter.nbytes / parts * parameter.requires_grad
        return sizes
