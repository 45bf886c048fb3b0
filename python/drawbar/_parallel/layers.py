"""The layers that are spread over the ranks. Their work is done in C++."""

import copy
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, cast

from torch import Tensor, nn

from drawbar import _C
from drawbar._config.source import ConfigSource, read_config, to_json
from drawbar._errors import Error
from drawbar._parallel.distributed import layout_of


def _as_parameter(tensor: Tensor) -> nn.Parameter:
    """Changes the class in place, since the C++ layer computes with this very tensor."""
    tensor.__class__ = nn.Parameter
    return cast(nn.Parameter, tensor)


class _SpreadLayer(nn.Module):
    def __getstate__(self) -> NoReturn:
        raise Error(f"{type(self).__name__} is spread over the ranks, so it cannot be copied or pickled; make another")


class MoE(_SpreadLayer):
    """A mixture of copies of `expert`, of which each rank holds its share.

    The other arguments are the options of the plugin moe. If `config` has a "moe" block, that wins.
    """

    def __init__(
        self,
        hidden_size: int,
        expert: nn.Module,
        num_experts: int = 1,
        ep_size: int = 1,
        k: int = 1,
        *,
        config: ConfigSource | None = None,
        mpu: Any = None,
        **options: Any,
    ) -> None:
        super().__init__()
        made: list[weakref.ref[nn.Module]] = []  # the C++ layer keeps only this rank's

        def make_expert() -> Callable[[Tensor], Tensor]:
            module = copy.deepcopy(expert)
            made.append(weakref.ref(module))
            return lambda rows: output[0] if isinstance(output := module(rows), tuple) else output

        params = to_json({"num_experts": num_experts, "ep_size": ep_size, "k": k, **options}, "MoE")
        self._native = _C.MoE(hidden_size, make_expert, read_config(config or {}), params, layout_of(mpu))
        for name in self._native.module_names():
            if name.startswith("experts."):
                self.get_submodule("experts").add_module(name[8:], made[int(name[8:])]())
            else:
                self.add_module(name, made[-1]() if name == "mlp" else nn.Module())
        for name, tensor in self._native.parameters():
            owner, key = name.split(".")
            self.get_submodule(owner).register_parameter(key, _as_parameter(tensor))

    @property
    def aux_loss_weight(self) -> float:
        return self._native.aux_loss_weight()

    def forward(self, hidden_states: Tensor, used_token: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the output, the auxiliary loss, and how many of this rank's tokens chose each expert."""
        return self._native.forward(hidden_states, used_token, self.training)

    def _ep_size(self) -> int:
        return len(self.get_parameter("gate.weight")) // len(list(self.get_submodule("experts").children()))

    def _describe(self, model: _C.NamedTensors) -> None:
        self._native.describe(model)
        for tensor in self.get_submodule("experts").state_dict(keep_vars=True).values():
            model.add_part(tensor, [], [])


class EmbeddingBag1D(_SpreadLayer):
    """torch's EmbeddingBag, with the table cut by columns over the model-parallel group of `mpu`."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        _weight: Tensor | None = None,
        config: ConfigSource | None = None,
        mpu: Any = None,
    ) -> None:
        super().__init__()
        options = mode, sparse, include_last_offset, padding_idx, _weight
        self._native = _C.EmbeddingBag1D(
            num_embeddings, embedding_dim, *options, read_config(config or {}), layout_of(mpu)
        )
        self.weight = _as_parameter(self._native.weight)

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        return self._native.forward(input, offsets, per_sample_weights)

    def _describe(self, model: _C.NamedTensors) -> None:
        self._native.describe(model)
