"""Optimizers that have no plugin, and whether each counts as coupling its tensors."""

import prodigyopt
import schedulefree
import torch


class Lars(torch.optim.Optimizer):
    """It reads norms on the host, counts steps outside the parameters' state, and gives parameters new memory."""

    def __init__(self, parameters, lr=0.05):
        super().__init__(parameters, {"lr": lr, "steps": 0})

    def step(self):
        self.param_groups[0]["steps"] += 1
        self.state["calls"] = {"count": self.state["calls"].get("count", 0) + 1}
        decay = (self.param_groups[0]["steps"] + self.state["calls"]["count"]) ** -0.5
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    velocity = self.state[p].setdefault("velocity", torch.zeros_like(p))
                    velocity.mul_(0.5).add_(p.grad, alpha=p.data.norm().item() / p.grad.norm().item())
                    p.data = p.data - group["lr"] * decay * velocity


class DeclaredLars(Lars):
    couples_tensors = False


class LateClipping(torch.optim.SGD):
    """It couples its tensors only from its fifth step on."""

    def step(self):
        self.param_groups[0]["steps"] = self.param_groups[0].get("steps", 0) + 1
        if self.param_groups[0]["steps"] >= 5:
            torch.nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], 0.1)
        super().step()


class Lookahead(torch.optim.Optimizer):
    """A wrapper, which as usual skips Optimizer.__init__ and has a state_dict of its own."""

    def __init__(self, parameters):
        self.inner = torch.optim.SGD(parameters, lr=0.05, momentum=0.5)
        self.param_groups, self.state, self.steps = self.inner.param_groups, {}, 0

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self):
        self.inner.step()
        self.steps += 1
        for p in self._parameters() if self.steps % 2 == 0 else ():
            p.data.copy_(self.state.setdefault(p, {"slow": p.data.clone()})["slow"].lerp_(p.data, 0.5))

    def state_dict(self):
        return {
            "inner": self.inner.state_dict(),
            "steps": self.steps,
            "own": [self.state.get(p) for p in self._parameters()],
        }

    def load_state_dict(self, saved):
        self.inner.load_state_dict(saved["inner"])
        self.param_groups, self.steps = self.inner.param_groups, saved["steps"]
        self.state = {p: state for p, state in zip(self._parameters(), saved["own"], strict=True) if state}

    def _parameters(self):
        return [p for group in self.param_groups for p in group["params"]]


def schedule_free(parameters):
    optimizer = schedulefree.AdamWScheduleFree(parameters, lr=0.01, warmup_steps=2)
    optimizer.train()
    return optimizer


FOREIGN = {
    "RMSprop": (lambda parameters: torch.optim.RMSprop(parameters, lr=0.002, momentum=0.5), False),
    "amsgrad": (lambda parameters: torch.optim.AdamW(parameters, lr=0.01, amsgrad=True), False),
    "Lars": (Lars, True),
    "DeclaredLars": (DeclaredLars, False),
    "ScheduleFree": (schedule_free, False),
    "Prodigy": (lambda parameters: prodigyopt.Prodigy(parameters, d0=2e-3, use_bias_correction=True), True),
    "Lookahead": (Lookahead, True),
    "LateClipping": (lambda parameters: LateClipping(parameters, lr=0.05, momentum=0.5), True),
}


def in_two_groups(make):
    """Most ranks own nothing of the first."""

    def made(parameters):
        first, *others = parameters
        return make([{"params": [first]}, {"params": others}])

    return made
