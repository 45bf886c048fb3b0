"""A parameter's full value, gradient and optimizer state, at any stage. All ranks make the same calls."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from drawbar._engine import Engine, engine_of


def tensors_among(params: Tensor | Iterable[Any] | None) -> list[Tensor]:
    return [params] if isinstance(params, Tensor) else [p for p in params or () if isinstance(p, Tensor)]


class GatheredParameters:
    """Within this context the parameters have their values. Changes are kept.

    With a `modifier_rank`, that rank's values reach all ranks at the end. Else all must change them alike.
    """

    def __init__(
        self,
        params: Tensor | Iterable[Tensor] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        self._modifier_rank = modifier_rank
        self._by_engine: dict[Engine, list[Tensor]] = {}
        for parameter in tensors_among(params if enabled else None):
            if engine := engine_of(parameter):
                self._by_engine.setdefault(engine, []).append(parameter)

    def __enter__(self) -> None:
        for engine, parameters in self._by_engine.items():
            engine._gather(parameters)

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        for engine, parameters in self._by_engine.items():
            # After a failure the other ranks may never come.
            engine._release(parameters, None if failure else self._modifier_rank)


def safe_get_full_fp32_param(param: Tensor) -> Tensor | None:
    """A copy of its fp32 master. None if no engine trains it."""
    engine = engine_of(param)
    return engine._native.master_weight(engine._name_of(param)) if engine and engine._trains(param) else None


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """Between backward and step: its gradient, averaged over the ranks and not yet clipped."""
    engine = engine_of(param)
    return engine._native.gradient(engine._name_of(param)) if engine and engine._trains(param) else None


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Any:
    """A copy of one entry of its optimizer's state, such as "exp_avg"."""
    engine = engine_of(param)
    if not engine or not engine._trains(param):
        return None
    if engine._foreign:
        return engine._foreign.state_of(param, optim_state_key)
    return engine._native.optimizer_state(engine._name_of(param), optim_state_key)
