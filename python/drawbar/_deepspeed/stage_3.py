"""Gives a model that the engine has sharded what DeepSpeed's clients look for on one of ZeRO-3's."""

import types
from typing import Any

from torch import nn

from drawbar import _C
from drawbar._deepspeed.partition import ZeroParamStatus, mark
from drawbar._engine import Engine
from drawbar._sharded import is_sharded


class _Owner:
    """By this a sharded model keeps its engine, which has its values. A copy of the model does not."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()


def attach(engine: Engine) -> None:
    for parameter in engine.module.parameters():
        mark(parameter)
        vars(parameter)["ds_persist"] = not is_sharded(parameter)
    vars(engine.module)["ds_external_parameters"] = tuple
    if engine._sharded is None:
        return
    vars(engine.module)["_drawbar_owner"] = _Owner(engine)
    for guarded in engine._sharded.guarded_classes():
        guarded.ds_status = property(lambda _: ZeroParamStatus.NOT_AVAILABLE)  # type: ignore[attr-defined]
    for module in engine.module.modules():
        if any(map(is_sharded, module.parameters(recurse=False))):
            vars(module)["_save_to_state_dict"] = types.MethodType(_save_to_state_dict, module)


def detach(engine: Engine) -> None:
    vars(engine.module).pop("_drawbar_owner", None)


def _save_to_state_dict(module: nn.Module, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    """Clients call state_dict for its keys, or on ranks that then save nothing."""
    own: dict[str, Any] = {}
    type(module)._save_to_state_dict(module, own, prefix, True)
    for name, value in own.items():
        if not keep_vars and is_sharded(value):
            _C.warn("at stage 3, state_dict() gives empty tensors for sharded weights; save with save_16bit_model")
            destination[name] = value.new_empty(0)
        else:
            destination[name] = value.detach() if not keep_vars and hasattr(value, "detach") else value
