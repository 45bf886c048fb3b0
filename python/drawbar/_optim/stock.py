"""Says which plugin a stock torch optimizer becomes."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import optim
from torch.utils.hooks import RemovableHandle

from drawbar._errors import Error

_ADAM = ("lr", "betas", "eps", "weight_decay")
# classes.py adds DeepSpeed's own optimizers.
PLUGINS: dict[type, tuple[str, tuple[str, ...]]] = {
    optim.Adafactor: ("Adafactor", ("lr", "beta2_decay", "eps", "d", "weight_decay")),
    optim.Adagrad: ("Adagrad", ("lr", "lr_decay", "eps", "weight_decay")),
    optim.Adam: ("Adam", _ADAM),
    optim.AdamW: ("Adam", _ADAM),
    optim.SGD: ("SGD", ("lr", "momentum", "dampening", "weight_decay", "nesterov")),
    optim.SparseAdam: ("sparse_adam", ("lr", "betas", "eps")),
}
# No plugin has these options, so the engine refuses one that is switched on later.
UNSUPPORTED = ("amsgrad", "maximize")


class Translation(NamedTuple):
    type: str  # as the config's optimizer.type
    params: dict[str, Any]
    live_keys: tuple[str, ...]


class EngineStep:
    """A hook for an optimizer that a plugin has replaced. The engine steps, and leaves that optimizer no gradient."""

    def __init__(self, optimizer: optim.Optimizer, step: "weakref.WeakMethod[Callable[[], None]]") -> None:
        """Installs the hook, in place of an earlier engine's."""
        self._step = step
        for hook in optimizer._optimizer_step_pre_hooks.values():
            if isinstance(hook, EngineStep):
                hook._handle.remove()
                break
        self._handle: RemovableHandle = optimizer.register_step_pre_hook(self)

    def __call__(self, _: optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if step := self._step():
            refuse_closure(*args[1:], **kwargs)
            step()


def refuse_closure(closure: object = None) -> None:
    if closure is not None:
        raise Error("the engine's optimizer takes no closure; compute the loss and call engine.backward before step")


def has_step_hooks(optimizer: optim.Optimizer) -> bool:
    lists = (getattr(optimizer, f"_optimizer_step_{when}_hooks", {}).values() for when in ("pre", "post"))
    return any(not isinstance(hook, EngineStep) for hooks in lists for hook in hooks)


def run_step_hooks(optimizer: optim.Optimizer | None, when: str) -> None:
    """Runs the program's "pre" or "post" hooks, for a step that does not go through the optimizer's own."""
    for hook in list(getattr(optimizer, f"_optimizer_step_{when}_hooks", {}).values()):
        if not isinstance(hook, EngineStep):
            hook(optimizer, (optimizer,), {})


def has_plugin(optimizer: optim.Optimizer) -> bool:
    """True if a plugin does all that this optimizer would."""
    if type(optimizer) not in PLUGINS or has_step_hooks(optimizer):
        return False
    # Adagrad fills its state when it is made. The state of an earlier engine's plugin goes to the next plugin.
    states = optimizer.state.values() if isinstance(optimizer.state, dict) else ()
    has_stepped = any(float(state.get("step", 1)) > 0 for state in states if state)
    return not has_stepped and not any(group.get(key) for group in optimizer.param_groups for key in UNSUPPORTED)


def translate(optimizer: optim.Optimizer, group: dict[str, Any]) -> Translation:
    name, keys = PLUGINS[type(optimizer)]
    params = {key: group[key] for key in keys} | {key: True for key in UNSUPPORTED if group.get(key)}
    if name == "Adam":
        params["adam_w_mode"] = group["decoupled_weight_decay"]
    if name == "Adagrad":
        params["initial_accumulator_value"] = optimizer.defaults["initial_accumulator_value"]
    return Translation(name, params, keys + UNSUPPORTED)
