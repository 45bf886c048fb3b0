"""DeepSpeed's optimizer classes. Each becomes its plugin in `initialize`; the Adams and Adagrad also step alone."""

from typing import Any, NoReturn

from torch import optim

from drawbar._errors import refuse
from drawbar._optim.stock import PLUGINS

Betas = tuple[float, float]


class _Adam(optim.Adam):
    def __init__(self, params: Any, bias_correction: bool, adam_w_mode: bool, amsgrad: bool, **options: Any) -> None:
        _refuse_amsgrad(amsgrad)
        super().__init__(params, decoupled_weight_decay=adam_w_mode, **options)
        self.adam_w_mode = adam_w_mode
        self.defaults["bias_correction"] = bias_correction
        for group in self.param_groups:
            group.setdefault("bias_correction", bias_correction)

    def step(self, closure: Any = None) -> Any:
        if not all(group["bias_correction"] for group in self.param_groups):
            _refuse_alone("Adam without bias correction")
        return super().step(closure)


class FusedAdam(_Adam):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        super().__init__(
            params, bias_correction, adam_w_mode, amsgrad, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay
        )


class DeepSpeedCPUAdam(_Adam):
    def __init__(
        self,
        model_params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(
            model_params, bias_correction, adamw_mode, amsgrad, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay
        )


class DeepSpeedCPUAdagrad(optim.Adagrad):
    def __init__(
        self,
        model_params: Any,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        fp32_optimizer_states: bool = True,
    ) -> None:
        _refuse_amsgrad(amsgrad)
        super().__init__(model_params, lr, eps=eps, weight_decay=weight_decay)


class _PluginOnly(optim.Optimizer):
    def step(self, closure: Any = None) -> NoReturn:
        _refuse_alone(type(self).__name__)


class FusedLamb(_PluginOnly):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        amsgrad: bool = False,
    ) -> None:
        _refuse_amsgrad(amsgrad)
        if max_grad_norm:
            refuse("max_grad_norm in an optimizer", 'use the config\'s "gradient_clipping"')
        values = lr, betas, eps, weight_decay, bias_correction, eps_inside_sqrt, max_coeff, min_coeff
        super().__init__(params, dict(zip(PLUGINS[FusedLamb][1], values, strict=True)))


class FusedLion(_PluginOnly):
    def __init__(
        self, params: Any, lr: float = 1e-3, betas: Betas = (0.9, 0.999), weight_decay: float = 0.0, **tuning: bool
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})


class DeepSpeedCPULion(FusedLion):
    def __init__(self, model_params: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(model_params, *args, **kwargs)


def _refuse_amsgrad(amsgrad: bool) -> None:
    if amsgrad:
        refuse("amsgrad in DeepSpeed's optimizers", "use torch.optim.Adam")


def _refuse_alone(name: str) -> NoReturn:
    refuse(f"{name} outside an engine", "pass it to initialize as it is, and call the engine's step")


_ADAM = (*PLUGINS[optim.Adam][1], "bias_correction")
PLUGINS |= {
    FusedAdam: ("Adam", _ADAM),
    DeepSpeedCPUAdam: ("Adam", _ADAM),
    DeepSpeedCPUAdagrad: PLUGINS[optim.Adagrad],
    FusedLamb: ("Lamb", (*_ADAM, "eps_inside_sqrt", "max_coeff", "min_coeff")),
    **dict.fromkeys((FusedLion, DeepSpeedCPULion), ("Lion", ("lr", "betas", "weight_decay"))),
}

_CLASS_OF_PLUGIN: dict[str, type[optim.Optimizer]] = {
    "adagrad": optim.Adagrad,
    "cpu_adam": DeepSpeedCPUAdam,
    "fused_adam": FusedAdam,
    "lamb": FusedLamb,
    "lion": FusedLion,
    "sgd": optim.SGD,
    "torch_adam": optim.Adam,
    "torch_adamw": optim.AdamW,
}


def give_class_of_plugin(optimizer: optim.Optimizer, plugin: str, is_offloaded: bool) -> None:
    """Makes the config's optimizer an instance of the class that DeepSpeed would have made."""
    if plugin in _CLASS_OF_PLUGIN:
        usual = DeepSpeedCPULion if plugin == "lion" and is_offloaded else _CLASS_OF_PLUGIN[plugin]
        # The present class comes first, so that its `step` stays.
        optimizer.__class__ = type(usual.__name__, (type(optimizer), usual), {})
    if "adam_w_mode" in optimizer.defaults:
        vars(optimizer)["adam_w_mode"] = optimizer.defaults["adam_w_mode"]
