"""deepspeed.initialize. It adapts the arguments and the config, where DeepSpeed reads them otherwise than Drawbar."""

import functools
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim import lr_scheduler as torch_schedulers

from drawbar import _C
from drawbar._build import VERSION
from drawbar._config import named_type, value_at
from drawbar._deepspeed import comm
from drawbar._deepspeed import config as configs
from drawbar._deepspeed.accelerator import get_accelerator
from drawbar._deepspeed.engine import DeepSpeedEngine
from drawbar._deepspeed.errors import UsageError, refuse
from drawbar._deepspeed.leaf_modules import apply_zero_leaf_module_config
from drawbar._deepspeed.lr_schedules import SCHEDULES
from drawbar._deepspeed.ops import give_class_of_plugin
from drawbar._deepspeed.partition import is_split, partitions
from drawbar._distributed import layout_of
from drawbar._initialize import adapt, cast_parameters, take_from_earlier_engines


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Any = None,
    config: Any = None,
    mesh_param: Any = None,
    config_params: Any = None,
) -> tuple[DeepSpeedEngine, Any, Any, Any]:
    if not isinstance(model, nn.Module):
        raise UsageError("initialize needs a torch.nn.Module as `model`")
    if mesh_param is not None:
        refuse("sequence parallelism", "leave `mesh_param` out")
    if hasattr(lr_scheduler, "step") and not isinstance(optimizer, Optimizer):
        _C.warn("`lr_scheduler` changes an optimizer that is not given; pass that too, or a function that makes one")
    checked = configs.read(_source_of(args, config if config is not None else config_params))
    as_given = value_at(checked, "")
    comm.init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)
    _say_who_runs()
    _check_accelerates_count()
    if hasattr(args, "local_rank"):
        args.local_rank = _C.local_rank()
    layout = layout_of(mpu)
    comm.use_mpu(mpu)

    if (name := str(value_at(checked, "optimizer.type"))).lower().startswith(("onebit", "zeroone")):
        refuse(f"1-bit optimizers ({name})", 'make "optimizer.type" Adam or Lamb')
    optimizer = _torch_class(checked, "optimizer", torch.optim, optimizer)
    if optimizer is None and not checked.has("optimizer"):
        checked.set("scheduler", "null")
    lr_scheduler = _torch_class(checked, "scheduler", torch_schedulers, lr_scheduler)
    if get_accelerator().device_name() == "cpu" and not checked.has("device"):
        checked.set("device", "cpu")
    checked.set("managed_gradient_accumulation", "null")  # DeepSpeedEngine sees to that
    _choose_precision(checked, model)
    settings = configs.DeepSpeedConfig(checked, mpu)
    settings._param_dict = as_given
    scheduler = settings.resolved.get("scheduler") or {}
    if lr_scheduler is None and scheduler.get("type") in SCHEDULES:
        lr_scheduler = functools.partial(SCHEDULES[scheduler["type"]], **scheduler["params"])
        checked.set("scheduler", "null")
    adapt(checked, has_own_scheduler=lr_scheduler is not None)

    take_from_earlier_engines(model)
    apply_zero_leaf_module_config(model, settings.zero_config.leaf_module)
    _prepare_parameters(model, checked)
    wanted = list(model.parameters() if model_parameters is None else model_parameters)
    if callable(optimizer) and not isinstance(optimizer, Optimizer):
        optimizer = optimizer(wanted)
    plugin = settings.resolved.get("optimizer") if optimizer is None else None
    groups, labels = _without_labels(wanted, plugin["params"]) if plugin else (wanted, [])
    engine = DeepSpeedEngine(settings, mpu, collate_fn, model, checked, optimizer, groups, lr_scheduler, layout)

    if plugin and engine.basic_optimizer:
        give_class_of_plugin(engine.basic_optimizer, plugin["type"], settings.zero_config.offloads_optimizer)
        for group, own in zip(engine.basic_optimizer.param_groups, labels, strict=False):
            group.update(own)
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data)
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler


@functools.cache
def _say_who_runs() -> None:
    _C.note(f"Drawbar {VERSION} runs this job in place of DeepSpeed")


def _check_accelerates_count() -> None:
    """Accelerate shares out the samples, so with a wrong count several ranks would train on the same ones."""
    state = sys.modules["accelerate.state"].PartialState._shared_state if "accelerate.state" in sys.modules else {}
    if state.get("distributed_type") == "DEEPSPEED" and state["num_processes"] != _C.world_size():
        raise UsageError(
            f"the job has {_C.world_size()} ranks, but Accelerate counts {state['num_processes']}, so ranks would "
            "train on the same batches; start the job with `drawbar as-deepspeed` before torchrun, deepspeed or "
            "accelerate launch, or call drawbar.as_deepspeed() before anything of Accelerate is set up"
        )


def _source_of(args: Any, config: Any) -> Any:
    named = [getattr(args, name, None) for name in ("deepspeed_config", "deepscale_config")]
    sources = [source for source in (config, *named) if source is not None]
    if len(sources) != 1:
        raise UsageError("give initialize one config: as `config`, or else as `args.deepspeed_config`")
    return sources[0]


def _torch_class(config: _C.Config, block: str, module: Any, own: Any) -> Any:
    """DeepSpeed takes the name of any of torch's optimizers and schedulers, also one that is no plugin."""
    name, params = (value_at(config, f"{block}.{key}") for key in ("type", "params"))
    if own is not None or not isinstance(getattr(module, str(name), None), type):
        return own
    try:
        configs.resolve_blocks(**{key: value_at(config, key) for key in (block, "plugin_paths")})
    except UsageError:
        if name not in ("Adam", "AdamW", "Muon"):  # these are DeepSpeed's own
            config.set(block, "null")
            return functools.partial(getattr(module, name), **params or {})
    return None


def _choose_precision(config: _C.Config, model: nn.Module) -> None:
    if config.has("precision"):
        return
    dtype = named_type(config)
    own_types = {p.dtype for p in model.parameters() if p.is_floating_point()}
    # DeepSpeed leaves a 16-bit model as it is, and does not scale its loss.
    if dtype == torch.float32 and own_types in ({torch.bfloat16}, {torch.float16}):
        dtype = own_types.pop()
        config.set(
            *("bf16", '{"enabled": true}')
            if dtype == torch.bfloat16
            else ("fp16", '{"enabled": true, "loss_scale": 1}')
        )
    # Scripts cast their inputs to the config's type, so the model must have it on every CPU.
    if dtype == torch.float32:
        return
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    config.set("precision.type", name)
    config.set("precision.params.compute", "native")
    if get_accelerator().device_name() == "cpu" and not (name == "bf16" and _C.cpu_has_fast_bf16()):
        _C.warn(
            f"this CPU has no fast {name}, so layers that are not fused may take many times as long as in fp32; "
            f"unless the script casts tensors to {name} itself, add "
            f'"precision": {{"type": "{name}", "params": {{"compute": "fastest"}}}}'
        )


def _prepare_parameters(model: nn.Module, config: _C.Config) -> None:
    for parameter in model.parameters():
        if is_split(parameter):
            # It has its shape from now on, and the engine asks for its values.
            parameter.data = parameter.new_zeros(()).expand(vars(parameter)["ds_shape"])
        else:
            partitions.pop(parameter, None)
    # The engine would keep a mixture of types, and DeepSpeed does not.
    cast_parameters(model, config, keeps_mixture=False)


def _without_labels(wanted: list[Any], options: dict[str, Any]) -> tuple[list[Any], list[dict[str, Any]]]:
    """As in torch, a group may have keys that its optimizer does not know."""
    if not wanted or not isinstance(wanted[0], dict):
        return wanted, []
    labels = [{key: group[key] for key in group.keys() - options.keys() - {"params"}} for group in wanted]
    return [
        {key: group[key] for key in group if key not in own} for group, own in zip(wanted, labels, strict=True)
    ], labels
