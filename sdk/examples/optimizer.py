"""An optimizer in Python. Drawbar runs it on whole fp32 tensors at every ZeRO stage, and saves its state."""

from typing import Annotated

import torch
from torch.optim.optimizer import ParamsT


class Example(torch.optim.Optimizer):
    """RMSProp with decoupled weight decay"""

    # No tensor's update depends on another tensor, so Drawbar may spread the tensors over the ranks.
    couples_tensors = False

    # The arguments after `params` are the keys of "params" in the config, each with its type, range and help.
    def __init__(
        self,
        params: ParamsT,
        lr: Annotated[float, "[0, inf)", "learning rate"] = 0.001,
        beta: Annotated[float, "[0, 1)", "decay rate of the mean square"] = 0.99,
        eps: Annotated[float, "(0, inf)", "added to the denominator"] = 1e-8,
        weight_decay: Annotated[float, "[0, inf)", "strength of the weight decay"] = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "beta": beta, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state.update(step=0, square=torch.zeros_like(weight))
                state["step"] += 1
                state["square"].lerp_(weight.grad.square(), 1 - group["beta"])
                root = (state["square"] / (1 - group["beta"] ** state["step"])).sqrt()
                weight -= group["lr"] * (weight.grad / (root + group["eps"]) + group["weight_decay"] * weight)
