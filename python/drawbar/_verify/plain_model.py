"""Rank 0's copy of the model: not sharded, cut, fused or checkpointed. It repeats the ranks' recorded forwards."""

import contextlib
import copy
import inspect
import pickle
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from drawbar._engine.dtypes import is_packed
from drawbar._mesh.cuts import unmark, whole_shape
from drawbar._mesh.exchange import remove_exchanges
from drawbar._verify.pieces import cut_after
from drawbar._verify.recorder import Call, map_outputs
from drawbar._zero.guard import ZeroParamStatus, plain_class

Tensors = dict[str, Tensor]
Packed = list[tuple[Tensor, Tensor]]  # sharded quantized weights and their scales, each with its whole values


class PlainModel:
    def __init__(
        self,
        module: nn.Module,
        names: dict[int, str],
        forwards: dict[nn.Module, Any],
        device: Any,
        packed: Packed,
        last_block: nn.Module | None,
    ) -> None:
        """`forwards` has what the modules had as their own forward, or None, where Drawbar has replaced that."""
        self._device = device
        # A sharded parameter has no values to copy.
        self._parameters = {
            names[id(p)]: nn.Parameter(torch.empty(whole_shape(p), dtype=p.dtype, device=device), p.requires_grad)
            for p in module.parameters()
            if not is_packed(p)
        }
        # In a ZeRO-3 job, TRL asks each weight whether it must be all-gathered.
        for parameter in self._parameters.values():
            vars(parameter)["ds_status"] = ZeroParamStatus.AVAILABLE
        memo: dict[int, Any] = {id(p): self._parameters[names[id(p)]] for p in module.parameters() if not is_packed(p)}
        # A module may keep a result of its last forward, which has a graph that cannot be copied.
        kept = (
            one for own in module.modules() for one in vars(own).values() if isinstance(one, Tensor) and one.grad_fn
        )
        memo |= {id(tensor): tensor.detach().clone() for tensor in (*module.buffers(), *kept)}
        memo |= {id(own): Tensor._make_subclass(plain_class(own), values.to(device)) for own, values in packed}
        self._module = copy.deepcopy(module, memo)
        self._last_block = memo.get(id(last_block))
        remove_exchanges(self._module)
        unmark(self._module)
        for weight, _ in packed:
            vars(memo[id(weight)]).update(copy.deepcopy(vars(weight), memo))
        for original, own in zip(module.modules(), self._module.modules(), strict=True):
            if original in forwards:
                vars(own).pop("forward", None)
                vars(own).update({"forward": copy.deepcopy(forwards[original], memo)} if forwards[original] else {})
            # transformers' layers have this switch.
            if vars(own).get("gradient_checkpointing") is True:
                vars(own)["gradient_checkpointing"] = False

    @torch.no_grad()
    def set_weights(self, weights: Tensors, trained: set[str]) -> None:
        for name, parameter in self._parameters.items():
            parameter.copy_(weights[name]).requires_grad_(name in trained)

    @torch.no_grad()
    def nudge_weights(self, spacing: float) -> None:
        """Moves each weight by about as much as rounding does. What that changes shows how exact a result is."""
        generator = torch.Generator().manual_seed(0)
        for parameter in self._parameters.values():
            factors = 1 + spacing * (2 * torch.rand(parameter.shape, generator=generator, dtype=torch.float64) - 1)
            parameter.copy_(parameter.cpu().double() * factors)

    def replay(self, call: Call, gradients: Tensors) -> Tensors:
        """Adds the call's gradients to those given, and returns its outputs."""
        outputs: Tensors = {}
        args, kwargs = pytree.tree_map_only(Tensor, lambda one: one.to(self._device), pickle.loads(call.inputs))
        cut = cut_after(self._last_block, call.piece) if call.piece and self._last_block else contextlib.nullcontext()
        with self._as_in(call), cut:
            map_outputs(self._module(*args, **kwargs), outputs.setdefault)
        # Small gradients would vanish in fp16, so they are scaled as the engine's are.
        largest = max(float(one.abs().max()) for one in call.gradients.values() if one.numel())
        scale = 2.0 ** -int(torch.frexp(torch.tensor(largest)).exponent)
        roots = [outputs[name] for name in call.gradients]
        given = [(one * scale).to(root) for one, root in zip(call.gradients.values(), roots, strict=True)]
        trained = {name: p for name, p in self._parameters.items() if p.requires_grad}
        inspect.unwrap(torch.autograd.backward)(roots, given)  # the job's own calls are recorded
        for name, parameter in trained.items():
            if parameter.grad is not None:
                gradients[name] = gradients.get(name, 0) + parameter.grad.to_dense().float().cpu() / scale
                parameter.grad = None
        return {name: outputs[name].detach().cpu() for name in call.gradients}

    @contextlib.contextmanager
    def _as_in(self, call: Call) -> Iterator[None]:
        for module, mode in zip(self._module.modules(), call.modes, strict=True):
            module.training = mode
        for name, buffer in self._module.named_buffers():
            if name in call.buffers:
                buffer.data = call.buffers[name].to(buffer.device, copy=True)
        is_on_cpu = self._device.type == "cpu"
        with (
            torch.random.fork_rng([] if is_on_cpu else [self._device]),
            torch.enable_grad(),
            torch.autocast(self._device.type, call.autocast, call.autocast is not None, cache_enabled=False),
        ):
            torch.set_rng_state(call.random_states[0])
            if not is_on_cpu:
                torch.cuda.set_rng_state(call.random_states[1], self._device)
            yield
