"""Runs an optimizer class on the gradients that `drawbar conform` gives it: by itself, or in an engine."""

import json
import os
from pathlib import Path

import torch
from torch import Tensor, nn

from drawbar import _C
from drawbar._engine.initialize import initialize
from drawbar._optim.coupling import couples_tensors
from drawbar._packages.classes import import_class, make_optimizer
from drawbar._packages.options import arguments_for
from drawbar._parallel.distributed import init_distributed
from drawbar._zero.gathered import GatheredParameters

# Each tensor's name, weight and gradient. A step writes the new weights.
Tensors = list[tuple[str, Tensor, Tensor | None]]


class Trial:
    def __init__(self, reference: str, tensors: Tensors, params: str) -> None:
        self.parameters = [nn.Parameter(weight.clone()) for _, weight, _ in tensors]
        names: dict[Tensor, str] = {
            parameter: name for parameter, (name, _, _) in zip(self.parameters, tensors, strict=True)
        }
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.optimizer = make_optimizer(reference, self.parameters, names, json.loads(params))
            self._random_state = torch.get_rng_state()
        self.couples_tensors = couples_tensors(self.optimizer)
        self._class, self._params = import_class(reference), params
        # A schedule-free optimizer refuses to step before this.
        getattr(self.optimizer, "train", bool)()

    def step(self, tensors: Tensors, params: str) -> None:
        if params != self._params:
            # A scheduler writes only the options that it changes.
            before, self._params = json.loads(self._params), params
            changed = {key: value for key, value in json.loads(params).items() if value != before.get(key)}
            for group in self.optimizer.param_groups:
                group.update(arguments_for(self._class, changed))
        for parameter, (_, _, gradient) in zip(self.parameters, tensors, strict=True):
            parameter.grad = None if gradient is None else gradient.clone()
        # Trials run side by side, and each must draw the numbers that it would draw alone.
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self._random_state)
            self.optimizer.step()
            self._random_state = torch.get_rng_state()
        self._write_weights(tensors)

    def _write_weights(self, tensors: Tensors) -> None:
        for parameter, (_, weight, _) in zip(self.parameters, tensors, strict=True):
            weight.copy_(parameter.detach())


class _Term(nn.Module):
    """A term of the loss, whose gradient is its input."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, gradient: Tensor) -> Tensor:
        return (self.weight * gradient).sum()


class _Loss(nn.Module):
    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        self.terms = nn.ModuleList(map(_Term, parameters))

    def forward(self, gradients: list[Tensor]) -> Tensor:
        return torch.stack([term(gradient) for term, gradient in zip(self.terms, gradients, strict=True)]).sum()


class EngineTrial(Trial):
    def __init__(self, reference: str, tensors: Tensors, params: str, config: str, meeting: Path) -> None:
        os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo")
        torch.set_num_threads(1)
        init_distributed(init_method=f"file://{meeting}", rank=_C.rank(), world_size=_C.world_size())
        super().__init__(reference, tensors, params)
        self._engine = initialize(model=_Loss(self.parameters), optimizer=self.optimizer, config=json.loads(config))[0]
        torch.set_rng_state(self._random_state)

    def step(self, tensors: Tensors, params: str) -> None:
        self._engine.backward(self._engine([gradient for _, _, gradient in tensors]))
        self._engine.step()
        with GatheredParameters(self.parameters):
            self._write_weights(tensors)

    def save(self, folder: Path) -> None:
        self._engine.save_checkpoint(folder)

    def load(self, folder: Path) -> None:
        self._engine.load_checkpoint(folder)
