"""Records a rank's forwards, and the gradients that the program's loss sends into their outputs.

With those, rank 0 can repeat the step on its own copy of the model, wherever the program computes its loss.
"""

import contextlib
import dataclasses
import hashlib
import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from drawbar._fused.late_logits import LateLogits

# A larger buffer is taken to be a constant, such as a mask.
_MOST_BUFFER_ELEMENTS = 1 << 16


@dataclasses.dataclass
class Call:
    """One forward. Its tensors are copies on the CPU."""

    inputs: bytes  # the arguments, pickled
    fingerprint: str  # of the tensors among them
    random_states: list[Tensor]
    autocast: torch.dtype | None
    modes: list[bool]  # each module's `training`
    buffers: dict[str, Tensor]
    outputs: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    gradients: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # of the step's loss on this rank
    piece: slice | None = None  # of the inputs' sequence, if the outputs are for that alone


def random_states(device: torch.device) -> list[Tensor]:
    return [torch.get_rng_state(), *([] if device.type == "cpu" else [torch.cuda.get_rng_state(device)])]


def fingerprint_of(tensors: list[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest() if tensors else ""


def map_outputs(output: Any, change: Callable[[str, Tensor], Tensor], name: str = "output") -> Any:
    """Replaces each tensor that needs a gradient. Unlike a pytree's map, this leaves late logits uncomputed."""
    if isinstance(output, Tensor):
        return change(name, output) if type(output) is not LateLogits and output.requires_grad else output
    if isinstance(output, dict):
        for key, value in list(dict.items(output)):
            if (changed := map_outputs(value, change, f"{name}.{key}")) is not value:
                _put(output, key, changed)
    elif dataclasses.is_dataclass(output):
        for key, value in list(vars(output).items()):
            vars(output)[key] = map_outputs(value, change, f"{name}.{key}")
    elif isinstance(output, list | tuple):
        values = [map_outputs(value, change, f"{name}[{number}]") for number, value in enumerate(output)]
        return type(output)(*values) if hasattr(output, "_fields") else type(output)(values)
    return output


def _put(output: dict[Any, Any], key: Any, value: Any) -> None:
    """transformers' outputs have each item as an attribute too, and their own methods would compute late logits."""
    (OrderedDict if isinstance(output, OrderedDict) else dict).__setitem__(output, key, value)
    if key in getattr(type(output), "__dataclass_fields__", ()):
        object.__setattr__(output, key, value)


class Recorder:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.used_outside: set[int] = set()  # the ids of leaves that get gradients along another way
        self._output_nodes: set[Any] = set()
        self._arrived: list[tuple[Call, str, Tensor]] | None = None  # during a backward

    def begin_call(self, module: nn.Module, device: torch.device, args: Any, kwargs: dict[str, Any]) -> Call:
        given = [one for one in pytree.tree_leaves((args, kwargs)) if isinstance(one, Tensor)]
        self._find_other_ways(given)
        inputs = pytree.tree_map_only(Tensor, _copy_of, (args, kwargs))
        small = {name: one for name, one in module.named_buffers() if one.numel() <= _MOST_BUFFER_ELEMENTS}
        return Call(
            inputs=pickle.dumps(inputs),
            fingerprint=fingerprint_of([one for one in given if not one.is_sparse]),
            random_states=random_states(device),
            autocast=torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None,
            modes=[one.training for one in module.modules()],
            buffers={name: _copy_of(one) for name, one in small.items()},
        )

    def end_call(self, call: Call, output: Any) -> Any:
        """Returns the output with copies of its tensors, whose hooks see only what the program sends into them."""

        def watched(name: str, tensor: Tensor) -> Tensor:
            call.outputs[name], given = _copy_of(tensor), tensor.clone()
            given.register_hook(lambda gradient: self._arrive(call, name, gradient))
            self._output_nodes.add(given.grad_fn)
            return given

        self.calls.append(call)
        return map_outputs(output, watched)

    @contextlib.contextmanager
    def backward(self, roots: list[Tensor], factor: Callable[[], float]) -> Iterator[list[Any]]:
        """Gives a list of what has arrived. `factor` turns that into the gradient of the step's loss."""
        self._find_other_ways(roots)
        arrived: list[tuple[Call, str, Tensor]] = []
        self._arrived = arrived
        try:
            yield arrived
        finally:
            self._arrived = None
        for call, name, gradient in arrived:
            call.gradients[name] = call.gradients.get(name, 0) + gradient * factor()

    def _arrive(self, call: Call, name: str, gradient: Tensor | None) -> None:
        if self._arrived is not None and gradient is not None:
            self._arrived.append((call, name, _copy_of(gradient).to_dense().float()))

    def _find_other_ways(self, tensors: list[Tensor]) -> None:
        """Walks the graph back to the recorded outputs. A parameter that it meets was used outside the forwards."""
        self.used_outside.update(id(one) for one in tensors if one.requires_grad and one.is_leaf)
        seen, waiting = set(self._output_nodes), [one.grad_fn for one in tensors]
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                seen.add(node)
                waiting += [earlier for earlier, _ in node.next_functions]
                if (leaf := getattr(node, "variable", None)) is not None:
                    self.used_outside.add(id(leaf))


def _copy_of(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)
