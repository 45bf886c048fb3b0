"""Makes an engine from the arguments of deepspeed.initialize."""

import json
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from drawbar import _C
from drawbar._build import VERSION
from drawbar._config.named_groups import add_named_groups
from drawbar._config.resolved import DeepSpeedConfig, DeepSpeedZeroConfig
from drawbar._config.source import ConfigSource, read_config
from drawbar._data.loader import Loader
from drawbar._engine.dtypes import apply_kept_modules
from drawbar._engine.engine import Engine
from drawbar._engine.model import plain_name
from drawbar._engine.registry import engine_of
from drawbar._errors import InputError, refuse
from drawbar._memory.advice import advise_if_out_of_memory
from drawbar._memory.automatic import choose_stage
from drawbar._mesh.groups import MeshGroups, complete_config
from drawbar._mesh.mesh import Mesh, Shape
from drawbar._packages.classes import make_optimizer
from drawbar._packages.installed import class_entries, report_packages
from drawbar._parallel.distributed import init_distributed, layout_of, refuse_unused_accelerator, use_mpu
from drawbar._verify.engine import VerifiedEngine
from drawbar._verify.verdict import FILE_VARIABLE
from drawbar._zero.guard import is_sharded, require_values
from drawbar._zero.leaf_modules import apply_zero_leaf_module_config
from drawbar._zero.shares import shares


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
    collate_fn: Callable[[list[Any]], Any] | None = None,
    config: ConfigSource | None = None,
    mesh_param: Any = None,
    config_params: ConfigSource | None = None,
) -> tuple[Engine, Any, Loader | None, Any]:
    """Returns the engine, the optimizer, the loader and the scheduler. All ranks call."""
    if not isinstance(model, nn.Module):
        raise InputError("initialize needs a torch.nn.Module as `model`")
    if mesh_param is not None:
        refuse("`mesh_param`", 'set "sequence_parallel_size" in the config')
    report_packages()  # a notebook may have installed one since the import
    given = _config_among(args, config if config is not None else config_params)
    source = read_config(given)
    device = json.loads(source.json("")).get("device", "auto")
    backend = "gloo" if device == "cpu" else None
    init_distributed(backend, distributed_port=distributed_port, dist_init_required=dist_init_required)
    if hasattr(sys.modules.get("deepspeed"), "__drawbar_version__"):
        _C.note(f"Drawbar {VERSION} runs this job in place of DeepSpeed")
    _check_accelerates_count()
    if hasattr(args, "local_rank"):
        args.local_rank = _C.local_rank()
    layout = layout_of(None if isinstance(mpu, MeshGroups) else mpu)
    complete_config(source, model, mpu, is_under_accelerate=_accelerates_state().get("distributed_type") == "DEEPSPEED")
    choose_stage(source, given, model, layout.data_size())
    resolved = DeepSpeedConfig(
        source,
        ranks=layout.data_size(),
        has_own_optimizer=optimizer is not None,
        has_own_scheduler=lr_scheduler is not None,
    )
    if resolved.get("device") == "cpu" and device != "cpu":
        refuse_unused_accelerator()
    shape = Shape.of(source)
    mesh = Mesh(model, shape, _C.rank(), mpu.own_pieces if isinstance(mpu, MeshGroups) else None)
    if mpu is None and shape.ranks_per_sample > 1:
        mpu = MeshGroups(shape.sequence, shape.tensor)
    use_mpu(mpu)

    # An earlier engine lives until the new one has taken over the optimizer's state.
    earlier_engines = _take_from_earlier_engines(model)
    apply_zero_leaf_module_config(model, DeepSpeedZeroConfig(**resolved.get("zero_optimization", {})).leaf_module)
    apply_kept_modules(model, resolved)
    wanted = list(model.parameters() if model_parameters is None else model_parameters)
    if optimizer is None and resolved.get("optimizer.type") and not resolved.native.has_optimizer_plugin():
        optimizer = _class_of_config(resolved, model, wanted)
    elif callable(optimizer) and not isinstance(optimizer, Optimizer):
        optimizer = optimizer(wanted)
    if isinstance(optimizer, Optimizer):
        names = {plain_name(name): p for name, p in model.named_parameters(remove_duplicate=False)}
        add_named_groups(optimizer, names, resolved, lr_scheduler)
    kind = VerifiedEngine if FILE_VARIABLE in os.environ else Engine
    try:
        engine = kind(model, resolved, optimizer, wanted, lr_scheduler, mpu, layout, mesh, collate_fn)
    except (RuntimeError, MemoryError) as error:
        advise_if_out_of_memory(error, resolved, is_in_pass=False)
        raise
    del earlier_engines
    _connect_scheduler(engine)
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data)
    return engine, engine.basic_optimizer and engine.optimizer, engine.training_dataloader, engine.lr_scheduler


def _config_among(args: Any, config: ConfigSource | None) -> ConfigSource:
    named = [getattr(args, name, None) for name in ("deepspeed_config", "deepscale_config")]
    sources: list[ConfigSource] = [source for source in (config, *named) if source is not None]
    if len(sources) != 1:
        raise InputError("give initialize one config: as `config`, or else as `args.deepspeed_config`")
    return sources[0]


def _class_of_config(config: DeepSpeedConfig, model: nn.Module, parameters: list[Any]) -> Any:
    """Makes the config's optimizer, if that is an installed class or one of torch's."""
    if not (entries := class_entries(config.get("optimizer.type"))):
        return config.make_torch_class("optimizer", torch.optim, parameters)
    names: dict[Tensor, str] = {parameter: plain_name(name) for name, parameter in model.named_parameters()}
    return make_optimizer(entries[0].value, parameters, names, config.get("optimizer.params"))


def _connect_scheduler(engine: Engine) -> None:
    """If the scheduler was made on another optimizer for the same parameters, that gets the engine's groups."""
    other, own = getattr(engine.lr_scheduler, "optimizer", None), engine.basic_optimizer
    if own is None or not isinstance(other, Optimizer) or other.param_groups[0] is own.param_groups[0]:
        return
    theirs, ours = (
        [set(map(id, filter(engine._trains, group["params"]))) for group in one.param_groups] for one in (other, own)
    )
    if theirs != ours:
        raise InputError(
            "`lr_scheduler` changes an optimizer with other groups than the engine's; pass that one as `optimizer`, or "
            "give `lr_scheduler` as a function of the optimizer"
        )
    for group, scheduled in zip(own.param_groups, other.param_groups, strict=True):
        # torch's schedulers keep their bounds in the groups, under keys such as "initial_lr" and "max_momentum".
        group.update({key: scheduled[key] for key in scheduled if key == "lr" or key.endswith(("_lr", "_momentum"))})
    # `_opt_called` keeps those schedulers from warning that their optimizer has not stepped.
    vars(other).update(param_groups=own.param_groups, _opt_called=True)
    own.register_load_state_dict_post_hook(lambda loaded: vars(other).update(param_groups=loaded.param_groups))


def _accelerates_state() -> dict[str, Any]:
    return sys.modules["accelerate.state"].PartialState._shared_state if "accelerate.state" in sys.modules else {}


def _check_accelerates_count() -> None:
    """Accelerate shares out the samples, so with a wrong count several ranks would train on the same ones."""
    state = _accelerates_state()
    if state.get("distributed_type") == "DEEPSPEED" and state["num_processes"] != _C.world_size():
        raise InputError(
            f"the job has {_C.world_size()} ranks, but Accelerate counts {state['num_processes']}, so ranks would "
            "train on the same batches; start the job with `drawbar as-deepspeed` before torchrun, deepspeed or "
            "accelerate launch, or call drawbar.as_deepspeed() before anything of Accelerate is set up"
        )


def _take_from_earlier_engines(model: nn.Module) -> list[_C.Engine]:
    """A sharded parameter's values exist only in its engine, which therefore hands them over and ends."""
    ended = []
    for parameter in filter(is_sharded, model.parameters()):
        if earlier := engine_of(parameter):
            if earlier._trained and not any(map(earlier._trains, model.parameters())):
                raise InputError(
                    f'another engine has sharded the frozen parameter "{earlier._name_of(parameter)}", and still needs '
                    "it; at stage 3, give each engine its own copy of a frozen module"
                )
            ended.append(earlier._native)
            earlier._hand_back_weights()
        elif parameter not in shares:
            require_values(parameter)
    return ended
