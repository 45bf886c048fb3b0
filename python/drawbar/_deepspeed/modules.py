"""The table of DeepSpeed's modules and their names. Any other name fails with a line that says so."""

import functools
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

import torch
import torch.distributed as dist

import drawbar
from drawbar._build import VERSION
from drawbar._checkpoint import zero_to_fp32
from drawbar._config.resolved import DeepSpeedConfig, DeepSpeedZeroConfig
from drawbar._deepspeed import (
    accelerator,
    checkpointing,
    comm,
    config,
    data,
    launcher,
    mesh,
    moe,
    op_builders,
    timer,
    utils,
)
from drawbar._engine import fragments
from drawbar._errors import InputError, refuse
from drawbar._optim import classes, schedules
from drawbar._optim.wrapper import DeepSpeedOptimizer
from drawbar._parallel.distributed import latest_data_parallel_group
from drawbar._zero import leaf_modules

DEEPSPEED_VERSION = (0, 19, 6)

Names = dict[str, Any]


def _take(module: ModuleType, names: str) -> Names:
    return {name: getattr(module, name) for name in names.split()}


def _matching(module: ModuleType, part: str) -> Names:
    return {name: value for name, value in vars(module).items() if part in name and not name.startswith("_")}


def _lacking(name: str, feature: str, advice: str) -> type:
    """Returns a class or function that can be imported, subclassed and named in isinstance, but not called."""
    return type(name, (), {"__new__": lambda *_, **__: refuse(f"{feature} ({name})", advice)})


def _lack(feature: str, names: str, advice: str = "run this job without `drawbar as-deepspeed`") -> Names:
    return {name: _lacking(name, feature, advice) for name in names.split()}


_version = ".".join(map(str, DEEPSPEED_VERSION))
_accelerator = _take(accelerator, "get_accelerator is_current_accelerator_supported")
_comm = {
    **_take(dist, "ProcessGroup ReduceOp is_available is_initialized new_group destroy_process_group"),
    **_take(dist, "get_rank get_world_size get_global_rank barrier monitored_barrier send recv isend irecv"),
    **_take(dist, "all_reduce reduce reduce_scatter reduce_scatter_tensor broadcast broadcast_object_list"),
    **_take(dist, "all_gather all_gather_object gather scatter all_to_all all_to_all_single"),
    "init_distributed": drawbar.init_distributed,
    **_take(comm, "get_local_rank get_world_group get_all_ranks_from_group all_gather_into_tensor"),
    **_lack("log of collectives", "log_summary", 'set "wall_clock_breakdown"'),
    "inference_all_reduce": dist.all_reduce,
    "allgather_fn": comm.all_gather_into_tensor,
    "reduce_scatter_fn": dist.reduce_scatter_tensor,
}
_groups = {
    "_get_data_parallel_group": latest_data_parallel_group,
    "_get_data_parallel_rank": comm.data_parallel_rank,
    "_get_data_parallel_world_size": comm.data_parallel_world_size,
    "_get_model_parallel_world_size": comm.model_parallel_world_size,
    **{
        f"{prefix}get_{axis}_parallel_{what}": functools.partial(comm.ask_mpu, f"get_{axis}_parallel_{what}")
        for prefix, axis in (("_", "sequence"), ("", "tensor_model"), ("", "model"))
        for what in ("group", "rank", "world_size")
    },
}
_zero = _take(drawbar.zero, " ".join(drawbar.zero.__all__)) | {"MiCS_Init": drawbar.zero.Init}
_leaves = _matching(leaf_modules, "leaf_module")
_fragments = _matching(fragments, "safe_")
_logging = _take(utils, "logger log_dist set_log_level_from_string")
_loaders = {"DeepSpeedDataLoader": drawbar.Loader, "RepeatingLoader": data.RepeatingLoader}
# The module also has constants: those like WARMUP_LR hold a class's name, and those like WARMUP_MIN_LR a key.
_schedules = {
    **{one.__name__: one for one in schedules.SCHEDULES.values()},
    **{plugin.upper(): one.__name__ for plugin, one in schedules.SCHEDULES.items()},
    **{key.upper(): key for one in schedules.SCHEDULES.values() for key in one.ARGUMENTS},
    "VALID_LR_SCHEDULES": [one.__name__ for one in schedules.SCHEDULES.values()],
    "WARMUP_LOG_RATE": "log",
    "WARMUP_LINEAR_RATE": "linear",
}
_config = {"DeepSpeedConfig": DeepSpeedConfig, "DeepSpeedConfigError": InputError}
_checkpointing = {
    **_take(checkpointing, "checkpoint configure is_configured reset"),
    "non_reentrant_checkpoint": checkpointing.checkpoint,
    **_lack("tracker of random states", "get_cuda_rng_tracker model_parallel_cuda_manual_seed", "use Megatron's own"),
}
_optimizer_names = {f"{name.upper()}_OPTIMIZER": name for name in ("adagrad", "adam", "adamw", "lamb", "lion", "muon")}
_builders = {name: type(name, (op_builders.OpBuilder,), {"NAME": op}) for name, (op, _) in op_builders.BUILDERS.items()}
_pipeline = _lack("pipeline parallelism", "PipelineModule PipelineEngine LayerSpec TiedLayerSpec", "use ZeRO-3")
_inference = _lack("inference engine", "init_inference InferenceEngine DeepSpeedHybridEngine")
_one_bit = _lack("1-bit optimizers", "OnebitAdam OnebitLamb ZeroOneAdam", "use Adam or Lamb")
# Programs test for these classes to tell DeepSpeed's code paths apart. They have no instances here.
_paths = functools.partial(_lack, "optimizer class for one stage or precision")
_estimate = functools.partial(_lack, "such estimate")
_internals = functools.partial(_lack, "such internals")

MODULES: dict[str, Names] = {
    "": {
        "__version__": _version,
        "version": _version,
        **dict(zip(("__version_major__", "__version_minor__", "__version_patch__"), DEEPSPEED_VERSION, strict=True)),
        "__git_hash__": "unknown",
        "__git_branch__": "unknown",
        "__drawbar_version__": VERSION,
        **_take(drawbar, "initialize init_distributed"),
        "DeepSpeedEngine": drawbar.Engine,
        "DeepSpeedOptimizer": DeepSpeedOptimizer,
        "add_config_arguments": config.add_config_arguments,
        **_config,
        **_accelerator,
        **_logging,
        **_pipeline,
        **_inference,
        **_lack("such context", "OnDevice", "use `with torch.device(...)`"),
        **_lack("flags for schedules", "add_tuning_arguments", "set the schedule in the config"),
        "tp_model_init": mesh.tp_model_init,
    },
    "accelerator": _accelerator,
    "accelerator.real_accelerator": _accelerator,
    "checkpoint.utils": _take(utils, "clone_tensors_for_torch_save") | _internals("get_model_ckpt_name_for_rank"),
    "checkpointing": _checkpointing,
    "comm": _comm,
    "comm.comm": _comm,
    "compression.helper": _take(utils, "recursive_getattr recursive_setattr"),
    "git_version_info": {
        "version": _version,
        "torch_info": {"version": torch.__version__, "cuda_version": "0.0", "nccl_version": "0.0"},
    },
    "launcher.runner": {
        "main": launcher.main,
        "DEEPSPEED_ENVIRONMENT_NAME": ".deepspeed_env",
        # Programs add the variables to send over ssh. Drawbar's ranks inherit all variables.
        "EXPORT_ENVS": [],
    },
    "module_inject.layers": {"GatherReplacedLayerParams": mesh.gather_cut_parameters},
    "moe.layer": {"MoE": moe.MoE},
    "moe.sharded_moe": _internals("top1gating top2gating topkgating _route_slots _sparse_encode _sparse_decode"),
    "moe.utils": _matching(moe, "moe_") | _matching(moe, "split_params"),
    "ops": {"__compatible_ops__": dict(op_builders.BUILDERS.values())},
    "ops.adagrad": _take(classes, "DeepSpeedCPUAdagrad"),
    "ops.adam": _take(classes, "FusedAdam DeepSpeedCPUAdam"),
    "ops.adam.cpu_adam": _take(classes, "DeepSpeedCPUAdam"),
    "ops.adam.fused_adam": _take(classes, "FusedAdam"),
    "ops.aio": {"AsyncIOBuilder": _builders["AsyncIOBuilder"]},
    "ops.lamb": _take(classes, "FusedLamb"),
    "ops.lion": _take(classes, "FusedLion DeepSpeedCPULion"),
    "ops.op_builder": _builders,
    "pipe": _pipeline,
    "profiling.flops_profiler": _lack("profiler", "FlopsProfiler get_model_profile", "use torch.utils.flop_counter"),
    "runtime": {"DeepSpeedOptimizer": DeepSpeedOptimizer},
    "runtime.activation_checkpointing.checkpointing": _checkpointing,
    "runtime.base_optimizer": dict.fromkeys(("DeepSpeedOptimizer", "ZeROOptimizer"), DeepSpeedOptimizer),
    "runtime.bf16_optimizer": _paths("BF16_Optimizer"),
    "runtime.config": _optimizer_names | _config,
    "runtime.data_pipeline.curriculum_scheduler": _take(data, "CurriculumScheduler"),
    "runtime.dataloader": _loaders,
    "runtime.engine": _optimizer_names
    | {"DeepSpeedEngine": drawbar.Engine, "autocast_if_enabled": drawbar.Engine._autocast},
    "runtime.fp16.fused_optimizer": _paths("FP16_Optimizer"),
    "runtime.fp16.onebit": _one_bit,
    "runtime.fp16.unfused_optimizer": _paths("FP16_UnfusedOptimizer"),
    "runtime.lr_schedules": _schedules,
    "runtime.pipe": _pipeline,
    "runtime.pipe.engine": _pipeline,
    "runtime.pipe.module": _pipeline,
    "runtime.precision_config": _take(config, "get_bfloat16_config"),
    "runtime.sequence_parallel.ulysses_sp": _take(drawbar, "TiledMLP TiledFusedLogitsLoss")
    | _take(mesh, "UlyssesSPAttentionHF UlyssesSPDataLoaderAdapter"),
    "runtime.swap_tensor": {"MIN_SWAPPABLE_BYTES": 1 << 20},
    "runtime.utils": _take(utils, "move_to_device see_memory_usage"),
    "runtime.zero": _zero,
    "runtime.zero.config": {"DeepSpeedZeroConfig": DeepSpeedZeroConfig, "ZeroStageEnum": config.ZeroStageEnum},
    # The units that Drawbar chooses hold their experts whole, so it needs none by default.
    "runtime.zero.leaf_module_config": {
        f"DEFAULT_LEAF_MODULE_{key}": [] for key in ("CLASSES", "NAMES", "NAME_SUFFIXES")
    },
    "runtime.zero.offload_config": _take(config, "OffloadDeviceEnum OffloadStateTypeEnum"),
    "runtime.zero.partition_parameters": {
        **_zero,
        **_accelerator,
        **_take(utils, "zero_wrapper_for_fp_tensor_constructor"),
        "_orig_torch_arange": torch.arange,
        **_internals("MultipleAllGatherHandles"),
        "partitioned_param_data_shape": [0],
    },
    "runtime.zero.stage3": _paths("DeepSpeedZeroOptimizer_Stage3")
    | _estimate("estimate_zero3_model_states_mem_needs_all_live"),
    "runtime.zero.stage_1_and_2": _paths("DeepSpeedZeroOptimizer")
    | _estimate("estimate_zero2_model_states_mem_needs_all_live"),
    "runtime.zero.utils": {"ZeRORuntimeException": InputError},
    "utils": _logging | _fragments | _leaves | _take(data, "RepeatingLoader"),
    "utils.groups": _groups,
    "utils.logging": _logging,
    "utils.tensor_fragment": _fragments,
    "utils.timer": _take(timer, "SynchronizedWallClockTimer"),
    "utils.torch": _take(utils, "required_torch_version"),
    "utils.zero_to_fp32": _matching(zero_to_fp32, "zero_checkpoint")
    | _take(zero_to_fp32, "to_torch_tensor main get_model_state_file get_optim_files"),
    "zero": _zero,
}


def _not_there(name: str) -> str:
    return f"Drawbar's stand-in for DeepSpeed has no {name}; do without it, or without `drawbar as-deepspeed`"


class _Refuser:
    """Refuses the import of any other module of DeepSpeed. Those in the table are in sys.modules already."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name.startswith("deepspeed."):
            # With a `name`, `from deepspeed import x` would replace this message by its own.
            raise ModuleNotFoundError(_not_there(name))


def _refuse_attribute(module: str, name: str) -> NoReturn:
    raise AttributeError(_not_there(f"{module}.{name}"))


def _module_named(name: str) -> ModuleType:
    if name not in sys.modules:
        parent, _, own = name.rpartition(".")
        sys.modules[name] = module = ModuleType(name)
        module.__spec__, module.__path__ = ModuleSpec(name, None, is_package=True), []
        setattr(_module_named(parent), own, module)
    vars(sys.modules[name])["__getattr__"] = functools.partial(_refuse_attribute, name)
    return sys.modules[name]


def install(package: ModuleType) -> None:
    for path, names in MODULES.items():
        vars(_module_named(f"{package.__name__}.{path}".rstrip("."))).update(names)
    sys.meta_path.insert(0, _Refuser())
