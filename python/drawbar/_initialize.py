"""Makes an engine from the arguments of deepspeed.initialize."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from drawbar import _C
from drawbar._config import ConfigSource, named_type, read_config
from drawbar._distributed import init_distributed, layout_of
from drawbar._engine import Engine, engine_of
from drawbar._errors import InputError
from drawbar._kept_in_fp32 import kept_in_fp32
from drawbar._loader import Loader
from drawbar._sharded import is_sharded, require_values


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: torch.optim.Optimizer | Callable[[Any], torch.optim.Optimizer] | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    config: ConfigSource | None = None,
    mesh_param: Any = None,
    config_params: ConfigSource | None = None,
) -> tuple[Engine, torch.optim.Optimizer | None, Loader | None, Any]:
    """Returns the engine, the optimizer, the loader and the scheduler. All ranks call."""
    if not isinstance(model, nn.Module):
        raise InputError("initialize needs a torch.nn.Module as `model`")
    if mesh_param is not None:
        raise InputError("Drawbar has no sequence parallelism; leave `mesh_param` out")
    sources = [one for one in (config, config_params, getattr(args, "deepspeed_config", None)) if one is not None]
    if len(sources) != 1:
        raise InputError("give initialize one config: as `config`, or else as `args.deepspeed_config`")
    checked = read_config(sources[0])
    init_distributed(distributed_port=distributed_port)

    take_from_earlier_engines(model)
    cast_parameters(model, checked, keeps_mixture=True)
    wanted = list(model.parameters() if model_parameters is None else model_parameters)
    if callable(optimizer) and not isinstance(optimizer, torch.optim.Optimizer):
        optimizer = optimizer(wanted)
    adapt(checked, has_own_scheduler=lr_scheduler is not None)
    engine = Engine(model, checked, optimizer, wanted, lr_scheduler, layout_of(mpu))
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data, collate_fn=collate_fn)
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler


def adapt(config: _C.Config, has_own_scheduler: bool) -> None:
    if has_own_scheduler and config.has("scheduler"):
        _C.note("the program's own scheduler takes the place of the config's")
        config.set("scheduler", "null")
    if config.json("activation_checkpointing.enabled") == "true":
        _C.warn('"activation_checkpointing.enabled" has no effect in Python; use torch.utils.checkpoint in the model')
    has_own_gpu = _C.has_own_gpu() and config.json("device") != '"cpu"'
    if not config.has("communication.type") and (has_own_gpu or _C.local_world_size() < _C.world_size()):
        config.set("communication.type", "c10d")


def cast_parameters(model: nn.Module, config: _C.Config, keeps_mixture: bool) -> None:
    """Prepares a 16-bit run. The engine casts a model of one type itself, and keeps the types of a mixed one."""
    dtype = named_type(config)
    kept = kept_in_fp32(model, config, dtype)
    others = [p for p in model.parameters() if p.is_floating_point() and p not in kept]
    has_16_bits = any(p.element_size() == 2 for p in others)
    keeps_parameters = any(isinstance(tensor, nn.Parameter) for tensor in kept)
    casts_others = not keeps_mixture if has_16_bits else keeps_parameters
    for tensor in *kept, *(others if casts_others and dtype != torch.float32 else ()):
        own_type = torch.float32 if tensor in kept else dtype
        # A parameter of zero.Init has one value for its whole shape, until the engine asks for its values.
        is_placeholder = "ds_tensor" in vars(tensor)
        values = tensor.new_zeros((), dtype=own_type).expand(tensor.shape) if is_placeholder else tensor
        tensor.data = values.detach().to(own_type)


def take_from_earlier_engines(model: nn.Module) -> None:
    """Sharded values exist only in their engine, so it hands them over, and ends."""
    for parameter in filter(is_sharded, model.parameters()):
        if earlier := engine_of(parameter):
            if earlier._trained and not any(map(earlier._trains, model.parameters())):
                raise InputError(
                    f'another engine has sharded the frozen parameter "{earlier._name_of(parameter)}", and still needs '
                    "it; at stage 3, give each engine its own copy of a frozen module"
                )
            earlier._hand_back_weights()
        else:
            require_values(parameter)
