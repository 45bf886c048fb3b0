"""Knows which optimizers update each tensor by itself, so that their state can be spread over the ranks.

No trial can show that of an unknown one, which may couple only large tensors, or only late in a run.
"""

from torch.optim import Optimizer

from drawbar._optim.stock import PLUGINS, has_step_hooks

# Every optimizer of these modules treats each tensor by itself. LBFGS, which does not, is refused elsewhere.
_MODULES = ("torch.optim.", "bitsandbytes.optim.")
_CLASSES = {
    "lion_pytorch.lion_pytorch.Lion",
    "schedulefree.adamw_schedulefree.AdamWScheduleFree",
    "schedulefree.radam_schedulefree.RAdamScheduleFree",
    "schedulefree.sgd_schedulefree.SGDScheduleFree",
    "transformers.optimization.Adafactor",
    "transformers.optimization.AdamW",
}


def couples_tensors(optimizer: Optimizer) -> bool:
    """True unless the optimizer's own class is known to treat each tensor alone.

    Its attribute `couples_tensors` has the last word.
    """
    if isinstance(given := getattr(optimizer, "couples_tensors", None), bool):
        return given
    name = f"{type(optimizer).__module__}.{type(optimizer).__qualname__}"
    is_known = name.startswith(_MODULES) or name in _CLASSES or type(optimizer) in PLUGINS
    return has_step_hooks(optimizer) or not is_known
