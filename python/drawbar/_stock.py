"""Says which plugin a stock torch optimizer becomes."""

import weakref
from typing import Any, NamedTuple

from torch import optim

from drawbar._errors import Error

STEP_REFUSAL = "the engine runs this optimizer; call engine.step() in place of optimizer.step()"
_ADAM = ("lr", "betas", "eps", "weight_decay")
# The stand-in for DeepSpeed adds its classes.
PLUGINS: dict[type, tuple[str, tuple[str, ...]]] = {
    optim.Adafactor: ("Adafactor", ("lr", "beta2_decay", "eps", "d", "weight_decay")),
    optim.Adagrad: ("Adagrad", ("lr", "lr_decay", "eps", "weight_decay")),
    optim.Adam: ("Adam", _ADAM),
    optim.AdamW: ("Adam", _ADAM),
    optim.SGD: ("SGD", ("lr", "momentum", "dampening", "weight_decay", "nesterov")),
    optim.SparseAdam: ("sparse_adam", ("lr", "betas", "eps")),
}
# No plugin has them, so the engine refuses one that is switched on later.
_UNSUPPORTED = ("amsgrad", "maximize")


class Translation(NamedTuple):
    type: str  # as the config's optimizer.type
    params: dict[str, Any]
    live_keys: tuple[str, ...]


class StepRefusal:
    """A hook for an optimizer that a plugin has replaced. Its own step would do nothing, or update a second time."""

    def __init__(self, engine: object) -> None:
        self._engine = weakref.ref(engine)

    def __call__(self, *_: object) -> None:
        if self._engine():
            raise Error(STEP_REFUSAL)


def has_step_hooks(optimizer: optim.Optimizer) -> bool:
    lists = (getattr(optimizer, f"_optimizer_step_{when}_hooks", {}).values() for when in ("pre", "post"))
    return any(not isinstance(hook, StepRefusal) for hooks in lists for hook in hooks)


def translate(optimizer: optim.Optimizer) -> list[Translation] | None:
    """One for each group. None unless a plugin does all that this optimizer would."""
    if type(optimizer) not in PLUGINS or has_step_hooks(optimizer):
        return None
    # Adagrad fills its state when it is made.
    has_stepped = any(float(state.get("step", 1)) > 0 for state in optimizer.state.values() if state)
    is_unsupported = any(group.get(key) for group in optimizer.param_groups for key in _UNSUPPORTED)
    if has_stepped or is_unsupported:
        return None
    name, keys = PLUGINS[type(optimizer)]
    translations = []
    for group in optimizer.param_groups:
        params = {key: group[key] for key in keys}
        if name == "Adam":
            params["adam_w_mode"] = group["decoupled_weight_decay"]
        if name == "Adagrad":
            params["initial_accumulator_value"] = optimizer.defaults["initial_accumulator_value"]
        translations.append(Translation(name, params, keys + _UNSUPPORTED))
    return translations
