"""GatheredParameters, for the parameters of zero.Init and those of an engine alike."""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from drawbar._engine.registry import engine_of
from drawbar._errors import InputError
from drawbar._parallel.distributed import current_device, from_all_ranks
from drawbar._zero.init import SANITY_CHECKS, building, in_common_order
from drawbar._zero.shares import shares


class GatheredParameters:
    """Within this context the parameters have their values, and changes are kept. All ranks enter it.

    With a `modifier_rank`, that rank's values reach all ranks at the end. Else all must change them alike.
    """

    def __init__(
        self,
        params: Tensor | Iterable[Tensor] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        given = [params] if isinstance(params, Tensor) else params or ()
        parameters = [p for p in given if isinstance(p, Tensor)] if enabled else []
        self._modifier_rank = modifier_rank
        self._of_init = in_common_order({p for p in parameters if p in shares})
        self._by_engine: dict[Any, list[Tensor]] = {}
        for parameter in parameters:
            if engine := engine_of(parameter):
                self._by_engine.setdefault(engine, []).append(parameter)

    def __enter__(self) -> None:
        for engine, parameters in self._by_engine.items():
            engine._gather(parameters)
        if building:
            building[0].use(self._of_init)
        for parameter in self._of_init:
            shares[parameter].users += 1
            shares[parameter].gather(parameter)
        checked = [p for p in self._of_init if shares[p].needs_modifier_rank]
        checked += [p for engine, own in self._by_engine.items() if engine._config.get(SANITY_CHECKS) for p in own]
        self._versions = [(p, p._version) for p in checked if self._modifier_rank is None]

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        is_changed = any(parameter._version != version for parameter, version in self._versions)
        # After a failure the other ranks may never come, so nothing is broadcast.
        source = None if failure else self._modifier_rank
        for parameter in filter(shares.__contains__, self._of_init):
            share = shares[parameter]
            share.users -= 1
            if share.users == 0 and not building:
                share.shard(parameter, source)
            elif source is not None:
                values = parameter.data.to(current_device()).contiguous()
                dist.broadcast(values, group=share.group, group_src=source)
                parameter.data.copy_(values)
        for engine, parameters in self._by_engine.items():
            engine._release(parameters, source)
        if self._versions and not failure and any(from_all_ranks(is_changed)):
            raise InputError(f'with "{SANITY_CHECKS}", an in-place modification needs a `modifier_rank`; give one')


def load_layer_by_layer(model: nn.Module, state: Mapping[str, Any], strict: bool) -> None:
    """Works as `load_state_dict`, but all-gathers only the parameters of the module that is being loaded."""

    def load_gathered(module: nn.Module, *args: Any) -> None:
        load = type(module)._load_from_state_dict
        may_load_children = load is not nn.Module._load_from_state_dict or bool(module._load_state_dict_pre_hooks)
        with GatheredParameters(module.parameters(recurse=may_load_children)):
            load(module, *args)

    with contextlib.ExitStack() as patches:
        for module in model.modules():
            vars(module)["_load_from_state_dict"] = functools.partial(load_gathered, module)
            patches.callback(vars(module).pop, "_load_from_state_dict")
        model.load_state_dict(state, strict)


def unwrap_model_for_generation(model: nn.Module) -> GatheredParameters:
    return GatheredParameters(model.parameters())


def register_external_parameter(module: nn.Module, parameter: Tensor) -> None:
    """Only checks its argument, since the engine all-gathers a parameter wherever a forward uses it."""
    if not isinstance(parameter, nn.Parameter):
        raise InputError(f"register_external_parameter takes a Parameter, but got a {type(parameter).__name__}")
