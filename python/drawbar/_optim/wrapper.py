"""The wrapper that DeepSpeed's clients expect round the optimizer, under ZeRO or in 16 bits."""

import weakref
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from drawbar._errors import Error
from drawbar._optim.stock import refuse_closure, run_step_hooks

if TYPE_CHECKING:
    from drawbar._engine.engine import Engine


class HookHolder:
    """TRL takes ZeRO-3's hooks off a model while all its weights are gathered. Drawbar's can stay."""

    def __init__(self, engine: "Engine") -> None:
        self._engine_or_none = weakref.ref(engine)
        self.forward_hooks: list[Any] = []
        self.backward_hooks: list[Any] = []

    def _register_deepspeed_module(self, module: nn.Module) -> None:
        pass

    @property
    def module(self) -> nn.Module:
        """A reference of its own would keep a sharded model alive, and so its engine."""
        return self._engine.module

    @property
    def _engine(self) -> "Engine":
        if (engine := self._engine_or_none()) is None:
            raise Error("this optimizer's engine is gone")
        return engine


class DeepSpeedOptimizer(HookHolder, torch.optim.Optimizer):
    """Other attributes, such as `param_groups` and `overflow`, are those of `optimizer`."""

    def __init__(self, engine: "Engine", optimizer: torch.optim.Optimizer) -> None:
        HookHolder.__init__(self, engine)
        self.optimizer = optimizer

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "optimizer"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self.optimizer if name in ("state", "param_groups") else self, name, value)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        refuse_closure(closure)
        replaced = None if self._engine._foreign else self.optimizer
        run_step_hooks(replaced, "pre")
        self._engine._step_for_optimizer()
        run_step_hooks(replaced, "post")

    def offload_states(self, *args: Any, **kwargs: Any) -> None:
        self._engine.offload_states(*args, **kwargs)

    def reload_states(self, non_blocking: bool = False) -> None:
        self._engine.reload_states(non_blocking)

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        self._engine.backward(loss, retain_graph=retain_graph, scale_wrt_gas=False)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._engine.zero_grad(set_to_none)

    def needs_scaler(self) -> bool:
        return bool(self._engine._config.precision["type"] == "fp16")

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)

    @property
    def cur_scale(self) -> float:
        return self._engine._native.next_loss_scale()

    @property
    def dynamic_loss_scale(self) -> bool:
        return self._engine.dynamic_loss_scale()

    @property
    def loss_scaler(self) -> "LossScaler":
        return LossScaler(self._engine_or_none)

    loss_scale = cur_scale
    loss_scale_config = loss_scaler


class LossScaler:
    """Shows the precision plugin's loss scale under DeepSpeed's names."""

    def __init__(self, engine: "weakref.ref[Engine]") -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or (engine := self._engine()) is None:
            raise AttributeError(name)
        options = engine._config.resolved["precision"]["params"]
        values = SimpleNamespace(
            cur_scale=engine._native.next_loss_scale(),
            loss_scale=engine._native.next_loss_scale(),
            cur_iter=engine.global_steps,
            dynamic_loss_scale=engine.dynamic_loss_scale(),
            scale_window=options.get("loss_scale_window"),
            min_loss_scale=options.get("min_loss_scale"),
        )
        return getattr(values, name)
